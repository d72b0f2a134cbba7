"""What makes a resumed run equal an unbroken one."""
