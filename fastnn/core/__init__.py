"""Tensors, autograd, the op registry, backends and random numbers."""
