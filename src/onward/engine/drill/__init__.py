"""The Trainer's side of `onward drill`."""
