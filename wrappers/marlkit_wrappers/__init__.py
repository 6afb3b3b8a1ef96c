"""The built-in environment plugins."""
