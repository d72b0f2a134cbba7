"""The part of a report that is about images and classes."""
