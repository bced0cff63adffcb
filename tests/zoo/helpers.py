import numpy as np

import fastnn
from fastnn.config import validate
from fastnn.data.base import DataInfo
from fastnn.tasks import build_task
from fastnn.tasks.fitting import check_outputs
from fastnn.zoo import ModelSettings, build_model
from fastnn.zoo.shapes import symbolic_input


def images(channels=1, side=8, classes=10):
    return DataInfo("classification", "image", (channels, side, side), classes)


def text(context=8, vocabulary=11):
    return DataInfo("language_model", "tokens", (context,), vocabulary, vocabulary)


def build(info, **model):
    return build_model(validate(ModelSettings, model, ("model",)), info)


def build_and_check(info, **model):
    """As a run does: the task then tests the model's outputs."""
    settings = validate(ModelSettings, model, ("model",))
    made = build_model(settings, info)
    check_outputs(build_task(info, None), made, settings, {"input": symbolic_input(info).array})


def batch(info, samples=3, device="cpu"):
    generator, shape = np.random.default_rng(0), (samples, *info.input_shape)
    if info.input_kind == "tokens":
        return fastnn.tensor(generator.integers(1, info.vocabulary, size=shape), device=device)
    return fastnn.tensor(generator.normal(size=shape).astype(np.float32), device=device)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())
