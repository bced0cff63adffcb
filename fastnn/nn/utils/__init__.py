"""Helpers on parameters and sequences, with the names of `torch.nn.utils`."""

from fastnn.nn.utils import rnn
from fastnn.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_
from fastnn.nn.utils.weights import parameters_to_vector, spectral_norm, vector_to_parameters, weight_norm

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parameters_to_vector",
    "rnn",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]
