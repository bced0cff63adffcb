import threading
import weakref

import numpy as np
import pytest

import fastnn
from fastnn.core import autograd
from fastnn.errors import ShapeError
from tests.ops.reference import assert_like_torch


def leaf(*values):
    return fastnn.tensor(np.array(values, np.float64), requires_grad=True)


def test_a_value_read_many_times_gets_the_sum_of_its_gradients():
    def diamond(F, x, y):
        shared = x * y
        return (shared.tanh() + shared) * shared + shared.sum(0) + x

    assert_like_torch(diamond, (3, 4), (4,))


def test_leaves_that_get_the_same_gradient_do_not_share_its_memory():
    x, y, seed = leaf(1, 2), leaf(3, 4), fastnn.tensor(np.ones(2))
    (x + y).backward(seed)
    (x * 2).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist(), seed.tolist()) == ([3, 3], [1, 1], [1, 1])


def test_only_leaves_that_ask_get_a_gradient_in_their_own_dtype():
    x, constant = fastnn.tensor([1.0, 2.0], requires_grad=True), fastnn.tensor(np.array([3.0, 4.0]))
    middle = x * constant
    middle.sum().backward()
    assert (x.grad.tolist(), x.grad.dtype) == ([3, 4], fastnn.float32)
    assert (constant.grad, middle.grad, middle.is_leaf, (x > 1).requires_grad) == (None, None, False, False)


def test_detach_stops_the_gradient():
    assert_like_torch(lambda F, x: x * x.detach().exp(), (3,))


def test_no_grad_nests_decorates_and_ends_after_an_error():
    x = leaf(1)
    with fastnn.no_grad():
        with fastnn.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
    assert not fastnn.no_grad()(lambda: x * 2)().requires_grad
    with pytest.raises(ZeroDivisionError), fastnn.no_grad():
        raise ZeroDivisionError
    assert (x * 2).requires_grad


def test_no_grad_holds_for_its_own_thread_alone():
    seen = []
    with fastnn.no_grad():
        thread = threading.Thread(target=lambda: seen.append((leaf(1) * 2).requires_grad))
        thread.start()
        thread.join()
    assert seen == [True]


def test_two_threads_may_share_one_block_of_modes():
    block, entered, left, after = fastnn.enable_grad(), threading.Event(), threading.Event(), []

    def work():
        with block:
            entered.set()
            left.wait(10)
        after.append(fastnn.is_grad_enabled())

    with fastnn.no_grad():
        with block:
            (thread := threading.Thread(target=work)).start()
            entered.wait(10)
        after.append(fastnn.is_grad_enabled())
        left.set()
        thread.join()
    assert after == [False, True]


def test_a_second_backward_pass_needs_retain_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_a_backward_pass_that_makes_no_sense_is_refused():
    with pytest.raises(RuntimeError, match="gradient argument"):
        (leaf(1, 2) * 2).backward()
    with pytest.raises(ShapeError, match=r"shape \(2,\)"):
        (leaf(1, 2) * 2).backward(fastnn.tensor([1.0]))
    with pytest.raises(RuntimeError, match="no tensor that requires"):
        fastnn.tensor(1.0).backward()
    with pytest.raises(ShapeError, match="floating-point"):
        fastnn.tensor([1], requires_grad=True)


def test_a_chain_longer_than_the_recursion_limit():
    total = x = leaf(1)
    for _ in range(3000):
        total = total + x
    total.backward()
    assert x.grad.item() == 3001


def test_only_what_backward_reads_is_kept_and_only_until_then():
    unread = leaf(1, 2) + 1
    read = unread.exp()
    loss = read.sum()
    unread, read = weakref.ref(unread.array), weakref.ref(read.array)
    assert unread() is None and read() is not None
    loss.backward()
    assert read() is None


def test_a_leaf_is_announced_once_its_gradient_is_whole():
    early, late, announced = leaf(2), leaf(3), []
    loss = (early * early).exp().log() * late * late
    autograd.backward(loss.origin, np.ones(1), on_ready=lambda each: announced.append(each.grad.item()))
    assert announced == pytest.approx([24, 36])
