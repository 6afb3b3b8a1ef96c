"""A simulator with the arrays of SMAC, which needs no game."""
