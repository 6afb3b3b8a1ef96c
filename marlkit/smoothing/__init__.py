"""Randomised smoothing and its certificates."""
