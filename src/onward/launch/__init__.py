"""One launch of a run: which run is meant, what it is given, and how it ended."""
