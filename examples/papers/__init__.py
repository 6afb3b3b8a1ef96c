"""What smoothing_paper.py and madt_paper.py share, and their tables."""
