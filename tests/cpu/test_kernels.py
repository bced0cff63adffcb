"""The primitives, GEMM, the update and augmentation, each against its NumPy form."""

import itertools

import numpy as np
import pytest

import fastnn
from fastnn import optim
from fastnn.compiler.pipeline import compile_graph, recording
from fastnn.core import arrays
from fastnn.core.arrays import Destination
from fastnn.core.backend import get_backend
from fastnn.core.expression import PRIMITIVES, Expr, argument, from_expr
from fastnn.cpu import own_threads
from fastnn.ops.augment import Draw, Rendering, render_pixels
from tests.ops.reference import normal

BINARY = ["less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "floor_divide", "remainder"]
BINARY += ["add", "subtract", "multiply", "divide", "power", "maximum", "minimum"]
EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, -3.0, 88.7, 89.0, -104.0, 1e30, -1e30, np.inf, -np.inf, np.nan]
ABSOLUTE = {"normal_cdf": 3e-7, "erf": 3e-7}  # as close as NumPy's float32 form is


def compiled(op, *operands):
    names = tuple("xy"[: len(operands)])
    with recording(get_backend("cpu")) as recorder:
        result = arrays.pointwise(from_expr(Expr(op, tuple(map(argument, names))), names), *operands)
    return compile_graph(recorder.finish(result))()


@pytest.mark.parametrize("op", [name for name in PRIMITIVES if name != "where"])
def test_a_primitive_in_float32(op):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 500), np.linspace(0.01, 20, 2000)])
    x = np.array([*EDGES, *sizes, *-sizes], np.float32)
    operands = (x[:, None], np.array(EDGES, np.float32)) if op in BINARY else (x,)
    with np.errstate(all="ignore"):
        right = PRIMITIVES[op].numpy(*(each.astype(np.float64) for each in operands)).astype(np.float32)
    relative = 1e-5 if op == "normal_pdf" else 4e-7  # its argument is rounded before the exponential
    np.testing.assert_allclose(compiled(op, *operands), right, relative, ABSOLUTE.get(op, 2e-38))


@pytest.mark.parametrize("op", ["floor_divide", "remainder", "power", "maximum"])
def test_a_primitive_on_integers(op):
    x, y = np.array([-(2**63), *range(-9, 10)])[:, None], np.array([*range(0 if op == "power" else -4, 5), 64, 65])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(compiled(op, x, y), PRIMITIVES[op].numpy(x, y))


@pytest.mark.parametrize("sizes", [(1, 64, 70), (5, 7, 3), (50, 272, 130), (20, 5000, 33), (3, 0, 4)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gemm_in_every_layout(sizes, dtype):
    rows, terms, columns = sizes
    for first, second, adds in itertools.product([(0, 1, 2), (2, 0, 1)], [(0, 1, 2), (0, 2, 1)], [False, True]):
        a, b = normal(2, rows, terms, order=first), normal(2, terms, columns, seed=1, order=second)
        bias, before = normal(columns, seed=2), normal(2, rows, columns + 3, seed=3)
        right, room = before.copy(), before.astype(dtype)
        right[..., 1:-2] = 0.5 * a @ b + bias + adds * before[..., 1:-2]
        with own_threads():
            arrays.gemm(*(x.astype(dtype) for x in (a, b, bias)), 0.5, Destination(room[..., 1:-2], adds))
        np.testing.assert_allclose(room, right, 0, 30 * np.finfo(dtype).eps * (1 + terms) ** 0.5)


def test_a_row_of_a_skinny_gemm_has_the_bits_that_it_has_alone():
    a, b = normal(7, 96).astype(np.float32), normal(50, 96, seed=1).astype(np.float32).T
    with own_threads():
        np.testing.assert_array_equal(arrays.gemm(a, b)[3:4], arrays.gemm(a[3:4], b))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RAdam", "RMSprop", "Adagrad", "Adadelta", "Lion", "Muon"])
def test_an_optimizers_update(name):
    def trained():
        weights = [fastnn.nn.Parameter(fastnn.tensor(normal(*shape), fastnn.float32)) for shape in [(90, 100), (3,)]]
        groups = [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.03}]
        optimizer = getattr(optim, name)(groups, lr=0.01, weight_decay=0.1)
        for step in range(8):
            for weight in weights:
                weight.grad = fastnn.tensor(normal(*weight.shape, seed=step + 1), fastnn.float32)
            optimizer.step()
        return optimizer.flat.values

    right = trained()
    with own_threads():
        np.testing.assert_allclose(trained(), right, 0, 2e-6)


@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, 3), (np.float32, 1)])
@pytest.mark.parametrize(
    "how",
    [
        Rendering((9, 8), (1, 2, 9, 8)),
        Rendering((9, 8), (1, 2, 9, 8), crop_padding=3, flip=True, vertical_flip=True),
        Rendering((9, 8), (0, 0, 9, 8), crop_padding=2, padding_mode="reflect", color_jitter=0.4, hue=0.2),
        Rendering((7, 15), (0, 0, 12, 11), crop_padding=1, resized_crop=(0.2, 1), flip=True),
    ],
)
def test_augmentation(how, dtype, channels):
    generator = np.random.default_rng(0)
    images, ids = generator.integers(256, size=(5, 12, 11, channels)).astype(dtype), generator.integers(5, size=16)
    draws, affine = generator.random((len(Draw), 16), np.float32), generator.random((2, channels), np.float32)
    right = render_pixels(images, ids, draws, affine, how)
    with own_threads():
        np.testing.assert_allclose(render_pixels(images, ids, draws, affine, how), right, 0, 1e-4)
