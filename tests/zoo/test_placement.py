import numpy as np
import pytest

import fastnn
from fastnn.core.backend import get_backend
from fastnn.core.modes import using
from fastnn.step.options import Compute
from fastnn.zoo import ModelSettings, build_model
from fastnn.zoo.placement import Placement
from tests.zoo.helpers import batch, build, images, text
from tests.zoo.originals import save_original
from tests.zoo.test_architectures import ON_THE_GPU

MODELS = ON_THE_GPU | {
    "gpt": (text(), {"name": "gpt", "depth": 1, "heads": 2, "width": 16}),
    "lstm": (text(), {"name": "lstm", "width": 8}),
    "convnet": (images(), {"name": "convnet", "channels": [8]}),
    "resnet": (images(), {"name": "resnet18", "width": 8}),
}


def test_only_the_weights_that_are_not_loaded_are_drawn(tmp_path, monkeypatch):
    save_original("vit", tmp_path)
    drawn, draw = [], fastnn.core.random.host_values
    monkeypatch.setattr("fastnn.core.random.host_values", lambda shape, fill: drawn.append(shape) or draw(shape, fill))
    model = build(images(3, 8, 7), pretrained=str(tmp_path))
    assert drawn == [(7, 16)] and 0 < model.head.weight.numpy().std() < 0.1 and not model.head.bias.numpy().any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_model_held_in_16_bits_alone_computes_what_it_does_under_autocast(name):
    info, keys = MODELS[name]

    def outputs(half):
        fastnn.manual_seed(0)
        model = build_model(ModelSettings(**keys), info, placement=Placement(get_backend("cuda"), half, trains=False))
        assert (half or fastnn.float32) in {each.dtype for each in model.parameters()}
        with Compute("bf16").active(), using(grad_enabled=False):
            return model.eval()(batch(info, 2, "cuda")).numpy().astype(np.float32)

    held, cast = outputs(fastnn.bfloat16), outputs(None)
    assert np.linalg.norm(held - cast) <= 2**-7 * np.linalg.norm(cast)
