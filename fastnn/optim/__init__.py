"""Optimizers, with PyTorch's names and results."""

from fastnn.optim import lr_scheduler
from fastnn.optim.adam import Adam, AdamW, RAdam
from fastnn.optim.adaptive import Adadelta, Adagrad, Lion, RMSprop
from fastnn.optim.ema import EMA
from fastnn.optim.fused import FusedOptimizer
from fastnn.optim.lookahead import Lookahead
from fastnn.optim.muon import Muon
from fastnn.optim.optimizer import Optimizer
from fastnn.optim.sgd import SGD

__all__ = [
    "EMA",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "FusedOptimizer",
    "Lion",
    "Lookahead",
    "Muon",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "lr_scheduler",
]
