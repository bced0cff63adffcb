import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.core.tensor import apply
from fastnn.ops.cross_entropy import CrossEntropy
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
