"""From images on disk to batches: list, decode once, split, augment."""
