"""Onward against its baselines. docs/benchmarks.md has the method and the figures."""
