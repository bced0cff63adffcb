"""A model from the user's own Python file."""

from pathlib import Path

from fastnn import nn
from fastnn.config.arguments import parameters_of
from fastnn.config.own_code import construct, find_class
from fastnn.data.base import DataInfo


def build_user_model(path: Path, options: dict[str, object], info: DataInfo) -> nn.Module:
    options = dict(options)
    factory = find_class(path, options.pop("class"), nn.Module, ("model",))
    if "context" not in parameters_of(factory) and info.input_kind == "tokens":
        options.pop("context", None)  # it is for the data
    offered = {"input_shape": info.input_shape, "outputs": info.outputs, "vocabulary": info.vocabulary}
    return construct(path, factory, options, ("model",), offered).train()  # its constructor may have left it otherwise
