"""Optimizers, with PyTorch's names and results."""

from fastnn.optim.adam import Adam, AdamW
from fastnn.optim.ema import EMA
from fastnn.optim.optimizer import Optimizer
from fastnn.optim.sgd import SGD

__all__ = ["EMA", "SGD", "Adam", "AdamW", "Optimizer"]
