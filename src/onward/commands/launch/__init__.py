"""One launch of a run: which run is meant, training it, and how it ended."""
