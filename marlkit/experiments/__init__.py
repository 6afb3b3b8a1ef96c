"""Whole experiments. Only this package may name a plugin."""
