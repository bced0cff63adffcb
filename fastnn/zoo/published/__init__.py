"""Published models, from `hf:OWNER/NAME` or a folder. Their own files say what they are."""

from fastnn.zoo.published.describe import Published, open_published
from fastnn.zoo.published.weights import load_weights

__all__ = ["Published", "load_weights", "open_published"]
