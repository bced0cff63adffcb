import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.compiler.plan import peak_bytes
from fastnn.core.cpu import CpuBackend
from fastnn.core.tensor import apply
from fastnn.ops.cross_entropy import CrossEntropy, LinearCrossEntropy
from fastnn.step.compile import Compiled
from tests.compiler.programs import assert_close, schedules_of
from tests.ops.reference import assert_like_torch, normal

TARGETS = np.array([0, 4, 2, 2, 1, 3])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"ignore_index": 2, "label_smoothing": 0.1}])
@pytest.mark.parametrize(
    ("logits", "targets"), [((6, 5), TARGETS), ((2, 5, 3), TARGETS.reshape(2, 3)), (normal(6, 5) * 1e3, TARGETS)]
)
def test_cross_entropy(reduction, options, logits, targets):
    assert_like_torch(lambda F, x, y: F.cross_entropy(x, y, reduction=reduction, **options), logits, targets)


def test_a_masked_class_and_an_ignored_row():
    logits = normal(3, 4)
    logits[:, 1] = -np.inf
    assert_like_torch(lambda F, x, y: F.cross_entropy(x, y), logits, np.array([0, -100, 3]))


def test_with_every_target_ignored_the_mean_is_not_zero(device):
    logits, targets = (
        fastnn.tensor(np.ones((2, 3), np.float32), device=device),
        fastnn.tensor([-100] * 2, device=device),
    )
    assert np.isnan(F.cross_entropy(logits, targets).item())


def test_it_counts_targets_and_first_right_guesses(device):
    logits = fastnn.tensor(np.float32([[1, 5, 5], [1, 5, 5], [9, 0, 0], [9, 0, 0]]), device=device)
    _, counted, right = apply(CrossEntropy(summed=False), logits, fastnn.tensor([1, 2, 0, -100], device=device))
    assert (counted.tolist(), right.tolist()) == ([1, 1, 1, 0], [1, 0, 1, 0])


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_named(label):
    with pytest.raises(IndexError, match=f"label {label}, at position 1"):
        F.cross_entropy(fastnn.tensor(np.ones((2, 3))), fastnn.tensor([0, label]))


def test_binary_cross_entropy_has_its_slope_at_logit_zero(device):
    logits = fastnn.tensor([0.0, 0, 0], device=device, requires_grad=True)
    F.binary_cross_entropy_with_logits(logits, fastnn.tensor([0, 1, 0.25], device=device), reduction="sum").backward()
    assert logits.grad.tolist() == [0.5, -0.5, 0.25]


def head(device, chunk_bytes):
    """A compiled loss of 50 rows and 300 classes, and its inputs."""
    op = LinearCrossEntropy(CrossEntropy(0.1, ignore_index=7), chunk_bytes)
    values = normal(50, 8), normal(300, 8), normal(300)
    inputs = [fastnn.tensor(each, fastnn.float32, device, requires_grad=True) for each in values]
    return Compiled(lambda x, *others: 3 * apply(op, x.tanh(), *others)[0]), inputs


def test_a_head_in_chunks_gives_the_same_gradients_in_less_memory(device, monkeypatch):
    monkeypatch.setattr(CpuBackend, "least_to_compile", 0)
    results, peaks = [], []
    for chunk_bytes in (1 << 30, 8000):
        loss, inputs = head(device, chunk_bytes)
        (total,) = loss(*inputs, fastnn.arange(50, device=device))
        total.backward()
        results.append([total.numpy(), *(each.grad.numpy() for each in inputs)])
        peaks.append(max(peak_bytes(each.steps) for each in schedules_of(loss)))
    assert_close(*results, 1e-5)
    assert peaks[1] < 50 * 300 * 4 < peaks[0]


def test_a_label_in_a_later_chunk_is_named_by_its_place_in_the_batch(device):
    loss, inputs = head(device, 8000)
    with pytest.raises(IndexError, match="label 300, at position 49"):
        loss(*inputs, fastnn.arange(251, 301, device=device))[0].item()
