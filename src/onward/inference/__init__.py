"""Exports and predictions, for any Predictor. Needs no Lightning."""
