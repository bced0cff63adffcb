"""Compiled ops and programs against NumPy in float64."""

import numpy as np
import pytest

import fastnn
from fastnn.core.cases import Case, Floats, Integers, image
from fastnn.core.op import OPS
from fastnn.core.tensor import apply
from fastnn.ops.attention import Attention
from fastnn.ops.batch_norm import BatchNorm, per_channel
from fastnn.ops.conv import Conv2d
from fastnn.ops.cross_entropy import CrossEntropy
from fastnn.ops.depthwise import DepthwiseConv2d
from fastnn.ops.dropout import Dropout
from fastnn.ops.pool import MaxPool2d
from fastnn.ops.reduce import Amax, Sum
from fastnn.ops.window import Window
from fastnn.step.compile import Compiled
from tests.compiler.programs import LARGE_SHAPES, Program, assert_close, results, schedules_of

WITH_OWN_FORMS = ["conv2d", "depthwise_conv2d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "pooled_norm"]
WITH_OWN_FORMS += ["cross_entropy", "linear_cross_entropy", "cached_attention"]
LARGER = {
    "long_sum": Case(Sum((0, 1)), Floats((3, 40001), (0, 1))),
    "wide_sum": Case(Sum((0,)), (70, 8192)),
    "tall_max": Case(Amax((1,)), (2, 3000, 3)),
    "batch_norm": Case(BatchNorm(), image(6, 40, 15, 15), *per_channel(40)),
    "strided": Case(Conv2d(Window((3, 3), (2, 2), (1, 1))), image(4, 32, 49, 48), image(48, 32, 3, 3), None),
    "winograd": Case(Conv2d(Window((3, 3), padding=(1, 1))), image(9, 32, 28, 26), image(48, 32, 3, 3), (48,)),
    "odd_winograd": Case(Conv2d(Window((3, 3), padding=(0, 2))), image(8, 48, 9, 7), image(32, 48, 3, 3), None),
    "dilated": Case(Conv2d(Window((3, 2), (3, 2), (4, 0), (2, 2))), image(2, 4, 10, 11), image(5, 4, 3, 2), None),
    "depthwise": Case(
        DepthwiseConv2d(Window((3, 3), padding=(1, 1)), 40), image(4, 40, 29, 20), image(40, 1, 3, 3), None
    ),
    "gapped_pool": Case(MaxPool2d(Window((2, 4), (3, 1), (1, 2))), image(2, 20, 13, 14)),
    "many_classes": Case(CrossEntropy(0.1), (5, 5003), Integers((5,), 5003)),
    "blocks_of_attention": Case(Attention(True, dropout=Dropout(0.3, site=1)), *[(2, 1, 730, 4)] * 3, None),
}


def evaluate(case, dtype, compiled):
    """The outputs, the inputs afterwards, and their gradients."""
    generator = np.random.default_rng(0)

    def put(values, requires_grad=False):
        exact = values.astype(np.float32).astype(dtype) if values.dtype.kind == "f" else values
        return fastnn.tensor(exact, requires_grad=requires_grad)

    def call(*given):
        left = iter(given)
        return apply(case.op, *(next(left) if isinstance(each, fastnn.Tensor) else each for each in inputs))

    fastnn.manual_seed(3)
    inputs = [put(value, grad) if isinstance(value, np.ndarray) else value for value, grad in case.draw(generator)]
    tensors = [each for each in inputs if isinstance(each, fastnn.Tensor)]
    function = Compiled(call, fusion=compiled)
    outputs = function(*tensors)
    assert bool(schedules_of(function)) == compiled
    if learning := [each for each in outputs if each.requires_grad]:
        sum((each * put(np.asarray(generator.normal(size=each.shape)))).sum() for each in learning).backward()
    gradients = [each.grad for each in tensors if each.grad is not None]
    return [each.numpy().astype(float) for each in (*outputs, *tensors, *gradients)]


def assert_like_numpy(case):
    assert_close(evaluate(case, np.float32, True), evaluate(case, np.float64, False), 2e-5)


@pytest.mark.parametrize(
    "name", [x if x in WITH_OWN_FORMS else pytest.param(x, marks=pytest.mark.slow) for x in OPS if x != "transfer"]
)
def test_an_ops_cases(name):
    for case in OPS[name].cases():
        assert_like_numpy(case)


@pytest.mark.parametrize("name", LARGER)
def test_sizes_that_take_several_tasks(name):
    assert_like_numpy(LARGER[name])


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(each, marks=pytest.mark.slow) for each in range(12, 150))])
def test_random_programs(seed):
    """A gradient that nearly cancels keeps few digits, so NumPy's own error is allowed too."""
    dtype, tolerance = (fastnn.float32, 2e-5) if seed % 4 else (fastnn.float64, 1e-11)
    reference, program = (Program(seed, length=7, **{"shapes": LARGE_SHAPES} if seed % 3 else {}) for _ in range(2))
    right, unfused = results(reference, reference, "cpu", fastnn.float64), results(program, program, "cpu", dtype)
    assert_close(results(program, Compiled(program), "cpu", dtype), right, tolerance, unfused)
