"""Every op's cases, and some at sizes that take other paths, on the GPU against float64 on the CPU."""

import numpy as np
import pytest

import fastnn
from fastnn.core import dtypes
from fastnn.core.cases import Case, Floats, Integers, image
from fastnn.core.modes import using
from fastnn.core.op import OPS
from fastnn.core.tensor import apply
from fastnn.ops.batch_norm import BatchNorm, per_channel
from fastnn.ops.conv import Conv2d
from fastnn.ops.cross_entropy import CrossEntropy, LinearCrossEntropy
from fastnn.ops.depthwise import DepthwiseConv2d
from fastnn.ops.embedding import Embedding
from fastnn.ops.group_norm import GroupNorm
from fastnn.ops.layer_norm import LayerNorm
from fastnn.ops.matmul import Linear
from fastnn.ops.pool import MaxPool2d
from fastnn.ops.pooled_norm import PooledNorm
from fastnn.ops.reduce import Amax, Sum
from fastnn.ops.scan import Cumsum
from fastnn.ops.scatter import Scatter
from fastnn.ops.softmax import Softmax
from fastnn.ops.sort import Argsort
from fastnn.ops.window import Window

pytestmark = pytest.mark.gpu

# Of the error's norm over the result's: a few roundings of each type.
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 3e-3, "bfloat16": 2.4e-2}


def depthwise_case(channels, window):
    return Case(DepthwiseConv2d(window, channels), image(2, channels, 19, 10), image(channels, 1, *window.size), None)


def narrow_case(count, height, width):
    filters = image(64, 64, 3, 3, scale=0.1)
    return Case(Conv2d(Window((3, 3), padding=(1, 1))), image(count, 64, height, width), filters, None)


def stem_case(count, height, width):
    filters = image(64, 3, 7, 7, scale=0.1)
    return Case(Conv2d(Window((7, 7), (2, 2), (3, 3))), image(count, 3, height, width), filters, None)


LARGER = {
    "long_sum": Case(Sum((0, 1)), Floats((3, 40000), (0, 1))),
    "tall_sum": Case(Sum((0,)), (5000, 216)),
    "tall_max": Case(Amax((1,)), (2, 3000, 3)),
    "batch_norm": Case(BatchNorm(), image(6, 96, 15, 15), *per_channel(96)),
    "pooled_norm": Case(
        PooledNorm(BatchNorm(), True, Window((3, 3), (2, 2), (1, 1))), image(3, 64, 22, 21), *per_channel(64)
    ),
    "group_norm": Case(GroupNorm(8), image(3, 96, 20, 20), (96,), (96,)),
    **{f"layer_norm_{width}": Case(LayerNorm(), (120, width), (width,), (width,)) for width in (192, 768, 1600)},
    "wide_pool": Case(MaxPool2d(Window((5, 4), (3, 2), (2, 1), (1, 2))), image(2, 8, 13, 14)),
    "huge_window": Case(MaxPool2d(Window((17, 16), (1, 9))), image(1, 3, 19, 30)),
    "softmax": Case(Softmax(), (5, 4104)),
    "head": Case(
        LinearCrossEntropy(CrossEntropy()), (9, 16), Floats((50257, 16), scale=0.2), None, Integers((9,), 50257)
    ),
    "padded_linear": Case(Linear(), (1030, 363), Floats((363, 363), scale=0.1), (363,)),
    "linear": Case(Linear(), (700, 16), Floats((264, 16), scale=0.3), (264,)),
    "common_ids": Case(Embedding(3), Integers((300,), 7), (600, 1032)),
    "rare_and_common_ids": Case(Embedding(), Integers((1100,), 70), (600, 24)),
    "rare_ids": Case(Embedding(3), Integers((301,), 200), (600, 1032)),
    "long_sort": Case(Argsort(), Floats((2, 2100), grad=False)),
    "long_cumsum": Case(Cumsum(1), Floats((2, 1100, 3), (0, 1))),
    "crowded_scatter": Case(Scatter(0, "replace"), (2,), Integers((8200,), 2), (8200,)),
    "depthwise": depthwise_case(144, Window((3, 3), padding=(1, 1))),
    "strided_depthwise": depthwise_case(40, Window((3, 3), (2, 2), (1, 1))),
    "wide_depthwise": depthwise_case(16, Window((7, 5), (3, 1), (3, 4), (2, 2))),
    "convolution": Case(Conv2d(Window((3, 3), (2, 2), (1, 1))), image(4, 32, 9, 8), image(64, 32, 3, 3), None),
    "narrow": narrow_case(3, 29, 21),
    "tiny_narrow": narrow_case(2, 5, 4),
    "resnet_stem": stem_case(2, 60, 44),
    # A row of taps has 64 values, but TMA cannot step from one pixel of 4 channels to the next.
    "long_narrow": Case(Conv2d(Window((3, 16), padding=(1, 0))), image(2, 4, 16, 23), image(8, 4, 3, 16), None),
    "odd_stem": Case(Conv2d(Window((7, 7), (2, 2), (3, 3))), image(2, 3, 9, 11), image(8, 3, 7, 7), None),
}


def evaluate(case, device, dtype, rounded_to):
    """Outputs, gradients, and inputs afterwards, from values that `rounded_to` holds exactly."""
    generator = np.random.default_rng(0)

    def put(values, dtype, requires_grad=False):
        exact = values.astype(rounded_to).astype(dtype) if values.dtype.kind == "f" else values
        return fastnn.tensor(exact, device=device, requires_grad=requires_grad)

    fastnn.manual_seed(3)
    drawn = case.draw(generator)
    inputs = [put(value, dtype, grad) if isinstance(value, np.ndarray) else value for value, grad in drawn]
    outputs = apply(case.op, *inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for output in outputs:
        seed = np.asarray(generator.normal(size=output.shape))
        if output.requires_grad:
            output.backward(put(seed, output.dtype).to(output.device), retain_graph=True)
    tensors = [each for each in inputs if isinstance(each, fastnn.Tensor)]
    return [each.numpy() for each in (*outputs, *tensors, *(each.grad for each in tensors if each.grad is not None))]


def assert_parity(case, dtype, tolerance=None):
    dtype = np.dtype(dtype)
    expected, found = evaluate(case, "cpu", dtypes.float64, dtype), evaluate(case, "cuda", dtype, dtype)
    for position, (right, ours) in enumerate(zip(expected, found, strict=True)):
        assert ours.shape == right.shape
        allowed = tolerance or max(TOLERANCES[dtype.name], TOLERANCES.get(ours.dtype.name, 0))
        error = np.linalg.norm(ours.astype(float) - right.astype(float))
        assert error <= allowed * max(np.linalg.norm(right.astype(float)), 0.1), f"result {position} of {case}"


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", OPS)
def test_every_op(name, dtype):
    if name == "transfer" and np.dtype(dtype) in dtypes.HALVES:
        with pytest.raises(NotImplementedError, match=f"cpu has no {dtype}"):
            fastnn.tensor([1.0], dtype, "cuda").cpu()
        return
    for case in OPS[name].cases():
        assert_parity(case, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", LARGER)
def test_larger_sizes(name, dtype):
    assert_parity(LARGER[name], dtype)


CROWDED = {
    "narrow": narrow_case(650, 15, 14),
    "stem": stem_case(16, 224, 224),
}


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", CROWDED)
def test_streaming_kernels_are_right_and_repeat_on_a_full_gpu(name):
    assert_parity(CROWDED[name], "float16")
    first, second = (evaluate(CROWDED[name], "cuda", dtypes.bfloat16, dtypes.bfloat16) for _ in range(2))
    assert [each.tobytes() for each in first] == [each.tobytes() for each in second]


@pytest.mark.parametrize("name", ["convolution", "odd_stem"])
def test_explicit_forms(name):
    with using(explicit_convolution=True):
        assert_parity(LARGER[name], "bfloat16")


@pytest.mark.parametrize("name", ["convolution", "linear"])
def test_tf32(name):
    with using(tf32=True):
        assert_parity(LARGER[name], "float32", TOLERANCES["float16"])  # it has float16's 10 bits
