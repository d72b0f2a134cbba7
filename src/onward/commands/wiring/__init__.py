"""Turns settings into objects. Nothing below this layer sees a config."""
