"""Arrays in NumPy's format."""
