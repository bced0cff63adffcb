"""The layers that a YAML `layers` list can name. Each takes one tensor, batch first, and returns one."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fastnn import nn
from fastnn.errors import ShapeError
from fastnn.nn import adapters
from fastnn.nn.module import Module

LayerClass = TypeVar("LayerClass", bound=type[Module])

LAYERS: dict[str, type[Module]] = {}
INFERRED: dict[str, Mapping[str, int]] = {}  # for each layer, the arguments that are the size of an input axis


def register_layer(name: str, *, infer: Mapping[str, int] | None = None) -> Callable[[LayerClass], LayerClass]:
    """Class decorator. `infer={"width": -1}` fills the argument `width` with the size of the input's last axis."""

    def add(layer: LayerClass) -> LayerClass:
        if not (isinstance(layer, type) and issubclass(layer, Module)):
            raise TypeError(f"the layer {name} must be a subclass of fastnn.nn.Module")
        if name in ("repeat", "residual") or (name in LAYERS and LAYERS[name].__module__.startswith("fastnn.nn")):
            raise ValueError(f"{name} is one of fastnn's own layers: choose another name")
        LAYERS[name], INFERRED[name] = layer, dict(infer or {})
        return layer

    return add


def inferred_arguments(name: str, shape: Sequence[int]) -> dict[str, Any]:
    """The arguments of the layer `name` that follow from its input's `shape`, batch axis included."""
    if (window := re.fullmatch(r"(?:conv|instance|.*_pool)\D*([12])d", name)) and len(shape) == int(window[1]) + 1:
        # The layer itself would take the batch for one sample's channels.
        raise ShapeError(
            f"{name} needs {len(shape) + 1} dimensions, the batch's included, and got shape {tuple(shape)}"
        )
    if any(not -len(shape) < axis < len(shape) for axis in INFERRED[name].values()):
        raise ShapeError(f"{name} needs more dimensions than an input of shape {tuple(shape)} has")
    return {argument: shape[axis] for argument, axis in INFERRED[name].items()}


def _add(infer: Mapping[str, int], **layers: type[Module]) -> None:
    for name, layer in layers.items():
        register_layer(name, infer=infer)(layer)


_add({"in_features": -1}, linear=nn.Linear, swiglu=nn.SwiGLU)
_add({"in_channels": 1}, conv1d=nn.Conv1d, conv2d=nn.Conv2d, patch_embedding=nn.PatchEmbedding)
_add({"in_channels": 1}, conv_transpose1d=nn.ConvTranspose1d, conv_transpose2d=nn.ConvTranspose2d)
_add({"num_features": 1}, batch_norm1d=nn.BatchNorm1d, batch_norm2d=nn.BatchNorm2d)
_add({"num_features": 1}, instance_norm1d=nn.InstanceNorm1d, instance_norm2d=nn.InstanceNorm2d)
_add({"num_channels": 1}, group_norm=nn.GroupNorm)
_add({"normalized_shape": -1}, layer_norm=nn.LayerNorm, rms_norm=nn.RMSNorm)
_add({"input_size": -1}, lstm=adapters.LSTMOutputs, gru=adapters.GRUOutputs, rnn=adapters.RNNOutputs)
_add({"embed_dim": -1}, multihead_attention=adapters.SelfAttention, cross_attention=adapters.CrossAttention)
_add({"d_model": -1}, transformer_encoder_layer=adapters.EncoderBlock, transformer_decoder_layer=adapters.DecoderBlock)
_add({"d_model": -1}, transformer=adapters.EncoderDecoder)
_add({"embed_dim": -1}, sinusoidal_positions=nn.SinusoidalPositions)
_add({"max_length": -2, "embed_dim": -1}, learned_positions=nn.LearnedPositions)
_add({}, embedding=nn.Embedding, rotary_positions=nn.RotaryPositions)
_add({}, flatten=nn.Flatten, unflatten=nn.Unflatten, identity=nn.Identity, unfold=nn.Unfold, fold=nn.Fold)
_add({}, permute=adapters.Permute, transpose=adapters.Transpose, mean=adapters.Mean, select=adapters.Select)
_add({}, max_pool1d=nn.MaxPool1d, avg_pool1d=nn.AvgPool1d, adaptive_avg_pool1d=nn.AdaptiveAvgPool1d)
_add({}, max_pool2d=nn.MaxPool2d, avg_pool2d=nn.AvgPool2d, adaptive_avg_pool2d=nn.AdaptiveAvgPool2d)
_add({}, adaptive_max_pool1d=nn.AdaptiveMaxPool1d, adaptive_max_pool2d=nn.AdaptiveMaxPool2d)
_add({}, pixel_shuffle=nn.PixelShuffle, pixel_unshuffle=nn.PixelUnshuffle)
_add({}, upsample=nn.Upsample, dropout=nn.Dropout, dropout2d=nn.Dropout2d, stochastic_depth=nn.StochasticDepth)
_add({}, relu=nn.ReLU, leaky_relu=nn.LeakyReLU, gelu=nn.GELU, silu=nn.SiLU, sigmoid=nn.Sigmoid, tanh=nn.Tanh)
_add({}, relu6=nn.ReLU6, prelu=nn.PReLU, elu=nn.ELU, softplus=nn.Softplus, mish=nn.Mish, glu=nn.GLU)
_add({}, hardtanh=nn.Hardtanh, hardsigmoid=nn.Hardsigmoid, hardswish=nn.Hardswish)
_add({}, softmax=nn.Softmax, log_softmax=nn.LogSoftmax)
