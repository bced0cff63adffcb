"""Helpers for plain loops, with the names of `torch.utils`."""

from fastnn.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
