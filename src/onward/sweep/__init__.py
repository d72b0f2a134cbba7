"""The parts of `onward train -m`."""
