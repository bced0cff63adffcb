"""What must hold for every registered op, on its own cases."""

import numpy as np
import pytest

import fastnn
from fastnn.core.op import OPS, FusedOp, Spec
from fastnn.core.tensor import Tensor, apply
from tests.ops.reference import normal


def tensors_for(case, dtype=np.float64):
    return [
        fastnn.tensor(value, dtype if value.dtype.kind == "f" else None, requires_grad=wanted)
        if isinstance(value, np.ndarray)
        else value
        for value, wanted in case.draw(np.random.default_rng(0))
    ]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def outcome(function, inputs):
    """The results, the gradients, and the inputs afterwards, since running statistics change."""
    results = as_tuple(function(*inputs))
    tracked = [result for result in results if result.requires_grad]
    # Each is read twice, so that an op which takes its gradient in several terms gets several.
    weights = [fastnn.tensor(normal(*result.shape, seed=seed)) for seed, result in enumerate(tracked * 2)]
    sum((result * weight).sum() for result, weight in zip(tracked * 2, weights, strict=True)).backward()
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    return [each.numpy() for each in (*results, *tensors, *(each.grad for each in tensors if each.requires_grad))]


def assert_fused_like_plain(case):
    fused = outcome(lambda *inputs: apply(case.op, *inputs), tensors_for(case))
    for ours, plain in zip(fused, outcome(case.op.plain, tensors_for(case)), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-9, atol=1e-10, err_msg=str(case), strict=True)


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if issubclass(op, FusedOp)])
def test_a_fused_op_equals_its_plain_composition(name):
    for case in OPS[name].cases():
        assert_fused_like_plain(case)


@pytest.mark.parametrize("name", OPS)
def test_results_are_as_inferred_and_backward_changes_nothing_that_it_is_given(name):
    cases = list(OPS[name].cases())
    assert cases
    for case in cases:
        inputs = tensors_for(case, np.float32)
        symbols = [Tensor(Spec(x.shape, x.dtype, x.backend)) if isinstance(x, Tensor) else x for x in inputs]
        results, inferred = (as_tuple(apply(case.op, *each)) for each in (inputs, symbols))
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in inferred], case
        for result in (result for result in results if result.requires_grad):
            gradient = fastnn.tensor(normal(*result.shape), result.dtype)
            watched = [each for each in (gradient, *inputs, *results) if isinstance(each, Tensor)]
            before, leaves = [each.numpy() for each in watched], [each for each in watched if each.is_leaf]
            gradients = []
            for _ in range(2):
                result.backward(gradient, retain_graph=True)
                gradients.append([each.grad.numpy() for each in leaves if each.grad is not None])
                for each in leaves:
                    each.grad = None
            np.testing.assert_equal([each.numpy() for each in watched], before, str(case))
            np.testing.assert_equal(*gradients, str(case))
