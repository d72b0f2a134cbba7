"""From pictures on disk to batches: list, decode once, split, augment."""
