"""Data sets: from the user's files to batches on the device."""

from fastnn.data.catalog import load_preprocessor, open_dataset, published_preprocessor

__all__ = ["load_preprocessor", "open_dataset", "published_preprocessor"]
