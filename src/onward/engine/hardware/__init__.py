"""Devices, precision and teams of processes."""
