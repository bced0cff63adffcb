import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from tests.ops.reference import assert_like_torch, normal

IDS = np.array([[0, 3, 3], [5, 3, 0]])


@pytest.mark.parametrize("ids", [IDS, IDS.T, IDS.astype(np.int32), np.array(3), IDS[:0]])
@pytest.mark.parametrize("padding_idx", [None, 3, -1])
def test_repeated_ids_add_up(ids, padding_idx):
    assert_like_torch(lambda F, ids, table: F.embedding(ids, table, padding_idx), ids, (6, 4))


def test_a_table_that_is_also_the_head():
    assert_like_torch(lambda F, ids, table: F.linear(F.embedding(ids, table), table), IDS, (6, 4))


def test_the_backward_pass_gives_the_same_bytes_twice(device):
    ids = fastnn.tensor(np.random.default_rng(0).integers(3, size=600), device=device)
    gradients = []
    for _ in range(2):
        table = fastnn.tensor(normal(5, 16), np.float32, device, requires_grad=True)
        F.embedding(ids, table).backward(fastnn.tensor(normal(600, 16), np.float32, device))
        gradients.append(table.grad.numpy())
    assert gradients[0].tobytes() == gradients[1].tobytes()
    np.testing.assert_allclose(gradients[0][1], normal(600, 16)[ids.numpy() == 1].sum(0), atol=1e-4)


@pytest.mark.parametrize("wrong", [6, -1])
def test_an_id_out_of_range_does_not_wrap(wrong):
    with pytest.raises(IndexError, match=f"{wrong}, at position 2"):
        F.embedding(fastnn.tensor([0, 1, wrong]), fastnn.tensor(np.ones((6, 2))))
