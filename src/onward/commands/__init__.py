"""One thin file a verb. None of them knows a task by name."""
