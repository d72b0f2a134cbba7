"""Training ingredients that suit any task."""
