"""What every task gets. Knows nothing of any one task's data or targets."""
