"""PyTorch as an expert runs it. Only the processes of `bench --against torch` import this package."""
