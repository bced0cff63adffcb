"""Random shapes, strides and stacks of layers. The draws are the same in every run."""

import numpy as np
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices, mutually_broadcastable_shapes

import fastnn
from fastnn.core.cases import Case, Floats, image
from fastnn.ops.batch_norm import BatchNorm
from fastnn.ops.pooled_norm import PooledNorm
from fastnn.ops.window import Window
from fastnn.step.rewrite import rewrite
from fastnn.step.trace import trace
from tests.ops.reference import assert_like_torch, normal
from tests.ops.test_registry import assert_fused_like_plain

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
sizes = st.integers(1, 5)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def strided(draw, shape):
    """Values, and the function that cuts a view of `shape` out of them: permuted, offset and with gaps."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [draw(pairs(0, 1)) for _ in shape]
    values = normal(*(start + size * (1 + gap) for size, (start, gap) in zip(shape, cuts, strict=True)), order=order)
    index = tuple(slice(start, None, 1 + gap) for start, gap in cuts)
    return np.asarray(values * draw(st.floats(0.5, 1.5)) + draw(st.floats(0.01, 0.1))), index


def compare(data, function, *shapes):
    values, indices = zip(*(data.draw(strided(shape)) for shape in shapes), strict=True)

    def on_views(F, *inputs):
        return function(F, *(each[index] for each, index in zip(inputs, indices, strict=True)))

    assert_like_torch(on_views, *values, dtypes=[np.float64])


@seeded
@given(st.data(), mutually_broadcastable_shapes(num_shapes=3, max_dims=4, max_side=4))
def test_broadcast_arithmetic(data, shapes):
    compare(data, lambda F, x, y, z: (x * y - z).tanh() / (1 + y * y) + x, *shapes.input_shapes)


@seeded
@given(st.data(), mutually_broadcastable_shapes(signature="(m?,k),(k,n?)->(m?,n?)", max_dims=2, max_side=4))
def test_matmuls(data, shapes):
    compare(data, lambda F, a, b: a @ b, *shapes.input_shapes)


@seeded
@given(st.data(), array_shapes(max_dims=4, max_side=5), st.sampled_from(["sum", "mean", "amax"]), st.booleans())
def test_reductions_and_softmax(data, shape, name, keepdim):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    compare(data, lambda F, x: (getattr(x, name)(axes, keepdim), x.softmax(axes[0]), x.reshape(-1)), shape)


@seeded
@given(st.data(), array_shapes(max_dims=3, max_side=5))
def test_indexing(data, shape):
    index = data.draw(basic_indices(shape, allow_newaxis=True))
    parts = index if isinstance(index, tuple) else (index,)
    assume(all((part.step or 1) > 0 for part in parts if isinstance(part, slice)))  # PyTorch has no others
    compare(data, lambda F, x: x[index], shape)


@seeded
@given(st.data(), pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.integers(1, 3), sizes, sizes)
def test_convolution_and_pooling(data, kernel, stride, padding, dilation, groups, channels, filters):
    size = [gap * (taps - 1) + data.draw(sizes) for taps, gap in zip(kernel, dilation, strict=True)]
    within = [min(each, taps // 2) for each, taps in zip(padding, kernel, strict=True)]

    def all_three(F, x, weight):
        convolved = F.conv2d(x, weight, None, stride, padding, dilation, groups)
        return convolved, F.max_pool2d(x, kernel, stride, within), F.avg_pool2d(x, kernel, stride, within)

    compare(data, all_three, (2, groups * channels, *size), (groups * filters, channels, *kernel))


@seeded
@given(st.data(), pairs(1, 3), sizes, sizes, sizes, st.booleans())
def test_attention(data, heads, queries, keys, width, causal):
    shapes = (2, heads[0] * heads[1], queries, width), *[(2, heads[0], keys, width)] * 2
    compare(data, lambda F, *x: F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True), *shapes)


@seeded
@given(sizes, pairs(3, 7), st.booleans(), st.booleans(), st.tuples(pairs(2, 3), pairs(1, 3), pairs(0, 1)))
def test_pooled_norm_against_plain(channels, size, training, relu, window):
    x, vector = image(2, channels, *size), (channels,)
    statistics = Floats(vector, grad=False), Floats(vector, (0.5, 2), grad=False)
    assert_fused_like_plain(
        Case(PooledNorm(BatchNorm(training), relu, Window(*window)), x, vector, vector, *statistics)
    )


# Every layer keeps the channels, so that any may follow any.
IMAGE_LAYERS = [
    ("Conv2d", 3, 3, 3, 1, 1), ("Conv2d", 3, 3, 1), ("BatchNorm2d", 3), ("BatchNorm2d", 3), ("ReLU",), ("ReLU",),
    ("MaxPool2d", 2, 2, 1), ("MaxPool2d", 3, 1, 1), ("AvgPool2d", 3, 1, 1), ("SiLU",), ("ReLU6",), ("Hardtanh",),
]  # fmt: skip
TOKEN_LAYERS = [("Linear", 6, 6), ("Linear", 6, 6, False), ("LayerNorm", 6), ("LayerNorm", 6), ("ReLU",), ("GELU",)]


def stacks(layers):
    same_size = [layer for layer in layers if layer[:2] != ("MaxPool2d", 2)]
    residual = st.lists(st.sampled_from(same_size), min_size=1, max_size=3)
    return st.lists(st.sampled_from(layers) | residual, min_size=2, max_size=7)


def run_stack(modules, x):
    for module in modules:
        x = x + run_stack(module, x) if isinstance(module, list) else module(x)
    return x


def build_stack(package, stack, built):
    def build(layer):
        built.append(getattr(package.nn, layer[0])(*layer[1:]).double())
        return built[-1]

    return [list(map(build, layer)) if isinstance(layer, list) else build(layer) for layer in stack]


@settings(seeded, max_examples=100)
@given(st.tuples(st.just((4, 3, 6, 5)), stacks(IMAGE_LAYERS)) | st.tuples(st.just((2, 3, 6)), stacks(TOKEN_LAYERS)))
def test_a_fused_stack_of_layers_against_pytorch(drawn):
    (shape, stack), ours, theirs = drawn, [], []
    our_stack, their_stack = build_stack(fastnn, stack, ours), build_stack(torch, stack, theirs)
    for seed, (our, their) in enumerate(zip(ours, theirs, strict=True)):
        weights = {name: normal(*each.shape, seed=seed) / 2 for name, each in our.named_parameters()}
        our.load_state_dict(weights, strict=False)
        their.load_state_dict({name: torch.tensor(each) for name, each in weights.items()}, strict=False)
    results = []
    for package, modules, layers in ((fastnn, our_stack, ours), (torch, their_stack, theirs)):
        x = package.tensor(normal(*shape), requires_grad=True)
        if package is fastnn:
            (y,) = rewrite(trace(lambda x, modules=modules: run_stack(modules, x), x))(x)
        else:
            y = run_stack(modules, x)
        y.backward(package.tensor(normal(*y.shape, seed=1)))
        gradients = [each.grad for layer in layers for each in layer.parameters()]
        statistics = [each for layer in layers for name, each in layer.named_buffers() if "running" in name]
        results.append([each.detach().numpy() for each in (y, x.grad, *gradients, *statistics)])
    for our, their in zip(*results, strict=True):
        np.testing.assert_allclose(our, their, rtol=1e-7, atol=1e-8)
