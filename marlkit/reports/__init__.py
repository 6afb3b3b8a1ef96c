"""Tables, plots and animations of results."""
