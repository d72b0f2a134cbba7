"""What every task gets. Knows nothing of pictures or classes."""
