import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from tests.ops.reference import image


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_it_drops_its_share_and_backward_draws_the_same_mask(p):
    x = fastnn.tensor(np.ones((400, 500), np.float32), requires_grad=True)
    result = F.dropout(x, p)
    F.dropout(x, p)  # a later draw must not disturb it
    result.sum().backward()
    np.testing.assert_allclose(np.unique(result.numpy()), [0, 1 / (1 - p)], rtol=1e-6)
    assert (result.numpy() == 0).mean() == pytest.approx(p, abs=0.005)
    np.testing.assert_array_equal(x.grad.numpy(), result.numpy())


def test_the_mask_follows_the_seed_and_the_call_but_not_the_layout_or_dtype():
    def masks(seed, values):
        fastnn.manual_seed(seed)
        return [(F.dropout(fastnn.tensor(values)).numpy() == 0).tolist() for _ in range(2)]

    x = image(2, 8, 3, 3)
    first, second = masks(1, x)
    assert first != second
    assert masks(1, np.ascontiguousarray(x, np.float32)) == [first, second] != masks(2, x)


def test_nothing_or_everything():
    x = fastnn.tensor([1.0, -2.0])
    assert F.dropout(x, 0).tolist() == F.dropout(x, 0.9, training=False).tolist() == [1, -2]
    assert F.dropout(x, 1).tolist() == [0, 0]
    with pytest.raises(ValueError, match="between 0 and 1"):
        F.dropout(x, 1.5)
