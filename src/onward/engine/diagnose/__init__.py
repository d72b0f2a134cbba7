"""Finding out why training fails, and saying it in the user's terms."""
