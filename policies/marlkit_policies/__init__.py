"""The built-in algorithm plugins."""
