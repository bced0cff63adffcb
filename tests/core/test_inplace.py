"""In-place methods and operators must give PyTorch's results, or an error."""

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.errors import HostReadError, ShapeError
from fastnn.step.compile import Compiled
from fastnn.step.rewrite import rewrite
from fastnn.step.trace import trace
from tests.ops.reference import assert_like_torch


def residual(F, x, y):
    out = x * 2
    alias = out
    out += y
    out *= x
    F.leaky_relu(out, inplace=True)
    return out, alias


def filled_piece_by_piece(F, x, y):
    out = x.new_zeros(3, 4)
    out[0] = y
    out[1:, ::2] += x[1:, :2] * x[:2, 2:]
    out[2].mul_(y)
    out.view(12)[5] = 7.0
    out.t()[3].copy_(x[:, 0])
    return out


def masked(F, x, y):
    scores = x * y
    scores.masked_fill_(x > 1, 0.5)
    scores[scores < 0] = -1.0
    return scores


def without_gradients(F, x, y):
    held = x.detach().clone()
    held += 0.5
    row = held[1]
    row -= y.detach()
    held[1:] = held[:-1].clone()
    held.clamp_(-1, 1).addcmul_(held.clone(), y.detach(), value=0.5).lerp_(y.detach(), 0.25)
    return held * x, row


@pytest.mark.parametrize("function", [residual, filled_piece_by_piece, masked, without_gradients])
def test_like_pytorch_eagerly_and_recorded(function):
    def recorded(F, *inputs):
        return rewrite(trace(lambda *each: function(F, *each), *inputs))(*inputs)

    assert_like_torch(function, (3, 4), (4,))
    assert_like_torch(recorded, (3, 4), (4,), theirs=function)


def test_descent_by_hand_updates_the_model(device):
    model = nn.Linear(3, 1).to(device)
    before = model.weight.numpy()
    model(fastnn.ones(1, 3, device=device)).sum().backward()
    with fastnn.no_grad():
        for p in model.parameters():
            p -= 0.5 * p.grad
    model.weight.data -= 0.25 * model.weight.grad
    np.testing.assert_allclose(model.weight.numpy(), before - 0.75, rtol=1e-6)
    with pytest.raises(RuntimeError, match="no_grad"):
        model.weight[0] += 1


def test_a_write_through_a_view_reaches_a_channels_last_weight():
    weight = nn.Conv2d(2, 2, 2).weight
    weight.data.view(-1)[1] = 9.0
    assert weight[0, 0, 0, 1].item() == 9


def test_contiguous_copies_where_pytorch_does():
    x = fastnn.ones(2, 3)
    x.t().contiguous().zero_()
    assert x.sum().item() == 6
    for function in (lambda x: x.t().contiguous().zero_(), lambda x: (x.t().contiguous(), x.zero_())):
        with pytest.raises(HostReadError, match="clone"):
            trace(function, x)


def test_overlapping_copies_read_the_old_values(device):
    x = fastnn.arange(6.0, device=device)
    x[1:] = x[:-1]
    assert x.tolist() == [0, 0, 1, 2, 3, 4]


def test_overwriting_what_backward_needs_is_an_error_and_nothing_else_is(device):
    weight, factors = fastnn.ones(2, device=device, requires_grad=True), fastnn.ones(2, 2, device=device)
    spoiled, spared = (weight * factors[0]).sum(), (weight * factors[1] + factors[0]).sum()
    factors[0] += 1
    spared.backward()
    assert weight.grad.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match=r"mul needs .* changed in place"):
        spoiled.backward()


def test_a_step_between_forward_and_backward_is_an_error():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer, loss = fastnn.optim.SGD(model.parameters()), model(fastnn.ones(2)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_data_can_be_swapped_out_and_back_under_an_optimizer():
    weight = nn.Parameter(fastnn.ones(2))
    optimizer = fastnn.optim.SGD([weight], lr=1)
    own, weight.data = weight.data, fastnn.zeros(2)
    assert (weight.tolist(), own.tolist()) == ([0, 0], [1, 1])
    weight.data = own * 5
    weight.sum().backward()
    optimizer.step()
    assert weight.tolist() == [4, 4]


@pytest.mark.parametrize("mode", [fastnn.enable_grad, fastnn.no_grad])
def test_a_residual_written_in_place_is_recorded_with_no_write(device, mode):
    norm, x = nn.BatchNorm2d(2).to(device), fastnn.tensor(np.zeros((2, 2, 3, 3), np.float32), device=device)

    def block(x):
        out = norm(x)
        out += x
        return F.relu(out, inplace=True)

    with mode(), fastnn.autocast(enabled=device == "cuda"):
        program = Compiled(block).record(x.bfloat16() if device == "cuda" else x)
    assert [node.op.name for node in program.nodes] == ["batch_norm", "add", "relu"]


def test_a_recorded_function_updates_a_buffer_on_every_call():
    count = fastnn.zeros(())
    function = Compiled(lambda x: x + count.add_(1))
    assert [function(fastnn.zeros(()))[0].item() for _ in range(3)] == [1, 2, 3] and function.recordable


@pytest.mark.gpu
def test_a_write_to_part_of_a_weight_reaches_its_16_bit_copy():
    layer = nn.Linear(8, 8, bias=False).cuda()
    fastnn.optim.SGD(layer.parameters()).flat.keep_half_copy(fastnn.bfloat16)
    with fastnn.no_grad(), fastnn.autocast():
        layer.weight[0] = 2.0
        assert layer(fastnn.ones(1, 8, device="cuda"))[0, 0].float().item() == 16


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda: fastnn.ones(1).expand(3).zero_(), ShapeError),
        (lambda: fastnn.ones(3).add_(fastnn.ones(2, 3)), ShapeError),
        (lambda: fastnn.arange(3).div_(2), ShapeError),
    ],
)
def test_refusals(change, error):
    with pytest.raises(error):
        change()
