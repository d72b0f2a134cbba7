"""A small regression task: the pattern for a task of your own."""
