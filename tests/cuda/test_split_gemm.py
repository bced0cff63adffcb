"""Filters' gradients in our own main loop."""

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.cuda import tensor_map
from fastnn.cuda.ops import split_gemm
from tests.compiler.programs import assert_close
from tests.compiler.test_fused_gemms import is_hopper

# The input's shape less its batch, the weight's, and a convolution's arguments.
LAYERS = {
    "one pixel": ((200, 13, 9), (136, 200, 1, 1), {"stride": 2}),
    "padded": ((72, 9, 7), (136, 72, 3, 2), {"padding": (2, 0), "dilation": (2, 1)}),
    "strided": ((64, 11, 14), (48, 64, 3, 3), {"padding": 1, "stride": 2}),
    "framed": ((128, 19, 11), (72, 128, 3, 3), {"padding": 1}),
    "framed and oblong": ((64, 12, 17), (40, 64, 4, 2), {"padding": (1, 0)}),
    "framed row": ((64, 5, 9), (64, 64, 1, 3), {"padding": (0, 2)}),
}


def gradient_of(name, batch=3, device="cuda"):
    """After two passes, so that the second adds to it; and the splits of those that ran in our loop."""
    shape, weight_shape, options = LAYERS[name]
    rng, dtype, calls = np.random.default_rng(0), fastnn.bfloat16 if device == "cuda" else fastnn.float64, []
    x = fastnn.tensor(rng.normal(size=(batch, *shape)).astype(fastnn.bfloat16), dtype, device)
    weight = fastnn.zeros(weight_shape, dtype=fastnn.float32 if device == "cuda" else dtype, device=device)
    weight.requires_grad_()
    with fastnn.autocast(dtype=fastnn.bfloat16, enabled=device == "cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(split_gemm, "_fastest", lambda splits, *sizes: calls.append(splits[-1]) or splits[-1])
        patch.setattr(tensor_map, "_LEAST_IM2COL_BYTES", 0 if batch == 3 else tensor_map._LEAST_IM2COL_BYTES)
        for _ in range(2):
            y = F.conv2d(x, weight, **options)
            y.backward(fastnn.tensor(rng.normal(size=y.shape).astype(fastnn.bfloat16), dtype, device))
    return weight.grad.numpy().astype(float), calls


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, pytest.param(501, marks=pytest.mark.real_gpu)])
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_has_the_precision_of_float32(name, batch, request):
    if batch == 3 and not request.config.getoption("--emulate"):
        batch = 17  # a real driver needs larger images
    ours, calls = gradient_of(name, batch)
    assert [bool(split.frames) for split in calls] == ["framed" in name] * 2 * is_hopper()
    assert_close([ours], [gradient_of(name, batch, "cpu")[0]], 1e-5 if is_hopper() else 8e-3)  # cuDNN's is in 16 bits
    assert ours.tobytes() == gradient_of(name, batch)[0].tobytes()
