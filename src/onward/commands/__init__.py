"""One file a verb: settings go in, and the task and the engine are wired together."""
