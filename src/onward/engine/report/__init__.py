"""One self-contained page about a run of any task."""
