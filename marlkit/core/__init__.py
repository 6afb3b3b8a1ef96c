"""The types that everything else is written against."""
