"""What people edit, copy or delete."""
