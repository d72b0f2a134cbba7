"""The checkpoint format, the durable store and its mirror."""
