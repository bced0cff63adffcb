"""Models: a `layers` list, a card of the zoo, published weights, or the user's own class."""

from fastnn.zoo.build import build_model, model_needs, resolve_model
from fastnn.zoo.settings import ModelSettings
from fastnn.zoo.shapes import describe_layers

__all__ = ["ModelSettings", "build_model", "describe_layers", "model_needs", "resolve_model"]
