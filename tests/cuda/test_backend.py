"""Arrays, memory, faults, and sizes that only a real GPU holds."""

import gc

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn.core import arrays
from fastnn.core.backend import get_backend
from fastnn.core.modes import using
from fastnn.cuda.launch import launch_flat
from fastnn.errors import DeviceUnavailableError, OutOfMemoryError

pytestmark = pytest.mark.gpu


def on_gpu(values, dtype=None, requires_grad=False):
    return fastnn.tensor(values, dtype, "cuda", requires_grad)


def test_devices_and_memory():
    fastnn.cuda.set_device(0)
    assert on_gpu([1.0]).device == "cuda:0"
    with pytest.raises(DeviceUnavailableError, match="numbered from 0"):
        fastnn.cuda.set_device(fastnn.cuda.device_count())
    free, total = fastnn.cuda.mem_get_info()
    assert 0 < free <= total
    before = fastnn.cuda.memory_allocated()
    fastnn.cuda.reset_peak_memory_stats()
    on_gpu(np.zeros(1 << 20, np.uint8))
    assert fastnn.cuda.memory_allocated() <= before
    assert fastnn.cuda.max_memory_allocated() == before + (1 << 20)


def test_out_of_memory_says_how_much():
    with pytest.raises(OutOfMemoryError, match="1,048,576 MiB"):
        get_backend("cuda").empty((1 << 40,), fastnn.uint8)


def test_views_and_overlapping_copies():
    values = np.arange(4000, dtype=np.int64).reshape(100, 40) + 2**53
    x = on_gpu(values).array
    np.testing.assert_array_equal(x.backend.download(x[::-3, 1:].T), values[::-3, 1:].T)
    arrays.assign(x[1:], x[:-1])
    np.testing.assert_array_equal(x.backend.download(x[1:]), values[:-1])


def test_ids_and_labels_out_of_range_are_named():
    with pytest.raises(IndexError, match=r"7, at position 2 .* 0 to 4"):
        F.embedding(on_gpu([0, 4, 7]), on_gpu(np.ones((5, 8), np.float32))).numpy()
    with pytest.raises(IndexError, match=r"3, at position 1 .* 0 to 2"):
        F.cross_entropy(on_gpu(np.ones((2, 3), np.float32)), on_gpu([0, 3])).item()


@pytest.mark.parametrize(
    ("out", "count", "complaint"),
    [
        (lambda: on_gpu([0.0, 0.0]).array, 2, "out: an array of i64"),
        (lambda: on_gpu([0, 0, 0]).array[::2], 2, "out: a contiguous array"),
        (lambda: on_gpu([0, 0]).array, 2**70, "count: .* does not fit"),
    ],
)
def test_a_launch_checks_its_arguments(out, count, complaint):
    with pytest.raises(TypeError, match=complaint):
        launch_flat("reduce.positions", [], 2, out(), count)


@pytest.mark.parametrize("width", [64, 128], ids=["short", "flash"])
def test_attention_dropout_keeps_the_mean_and_one_mask_for_both_passes(width):
    shape = (2, 2, width, width)
    q, identity = on_gpu(np.zeros(shape), fastnn.bfloat16), np.broadcast_to(np.eye(width), shape)
    for explicit in (False, True):
        v = on_gpu(identity, fastnn.bfloat16, requires_grad=True)
        with using(explicit_attention=explicit):
            weights, again = (F.scaled_dot_product_attention(q, q, v, dropout_p=0.25) for _ in range(2))
        weights.backward(on_gpu(identity, fastnn.bfloat16))
        weights = weights.numpy().astype(float)
        assert (weights == 0).mean() == pytest.approx(0.25, abs=0.02)
        assert weights.sum(-1).mean() == pytest.approx(1, abs=0.03)
        assert ((weights == 0) != (again.numpy() == 0)).mean() > 0.3
        np.testing.assert_array_equal(v.grad.numpy().swapaxes(2, 3) == 0, weights == 0)


@pytest.mark.real_gpu
def test_the_last_of_over_two_billion_logits_is_right():
    rows, classes = 42_731, 50_257
    generator = np.random.default_rng(0)
    across, down = generator.normal(size=classes), generator.uniform(0.5, 2, size=(rows, 1))
    logits = (on_gpu(down, fastnn.bfloat16) * on_gpu(across, fastnn.bfloat16)).requires_grad_()
    losses = F.cross_entropy(logits, on_gpu(np.arange(rows)), reduction="none")
    losses.sum().backward()
    last = fastnn.tensor(logits[-1:].numpy(), fastnn.float64, requires_grad=True)
    expected = F.cross_entropy(last, fastnn.tensor([rows - 1]))
    expected.backward()
    assert losses[-1].item() == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(logits.grad[-1:].numpy().astype(float), last.grad.numpy(), rtol=0.01)


@pytest.mark.real_gpu
def test_dlpack_shares_memory_with_cupy():
    import cupy

    x = on_gpu(np.arange(6, dtype=np.float32).reshape(2, 3)).T
    theirs = cupy.from_dlpack(x.array)
    np.testing.assert_array_equal(theirs.get(), x.numpy())
    back = x.backend.from_dlpack(theirs)
    assert (back.pointer, back.strides) == (x.array.pointer, x.array.strides)


@pytest.mark.real_gpu
def test_a_dropped_graph_gives_its_memory_back():
    backend, size = get_backend("cuda"), 12 << 30
    for _ in range(fastnn.cuda.mem_get_info()[1] // size + 1):
        backend.runtime.capture(lambda: arrays.assign(backend.empty((size,), fastnn.uint8)[:8], 0))()
        gc.collect()
