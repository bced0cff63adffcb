"""A data set that the user writes as a Python class, as for PyTorch."""
