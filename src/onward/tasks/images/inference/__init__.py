"""Using a trained classifier: predictions and exports. Needs no Lightning."""
