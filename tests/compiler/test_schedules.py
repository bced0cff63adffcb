"""What the compiler makes of models' usual habits: how many loops, and what it keeps."""

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.bench.user_models import images, text
from fastnn.compiler.plan import peak_bytes
from fastnn.compiler.steps import LoopStep
from fastnn.step.compile import Compiled, CompiledProgram
from tests.compiler.programs import assert_close, schedules_of

pytestmark = pytest.mark.usefixtures("interpreted")


def large_loops(function, *shapes):
    """Of forward and of backward, the loops that are as long as the first input."""
    inputs, compiled = [fastnn.randn(shape, requires_grad=True) for shape in shapes], Compiled(function)
    compiled(*inputs)
    steps = [step for step in schedules_of(compiled)[0].steps if isinstance(step, LoopStep)]
    large = [step for step in steps if 2 * step.lowered.loop.space.size >= inputs[0].numel()]
    return sum(not step.is_backward for step in large), sum(step.is_backward for step in large)


def test_a_norm_written_by_hand_is_one_loop_each_way_with_what_surrounds_it():
    for norm in (text.PlainNorm(64), text.WideNorm(64), nn.LayerNorm(64)):
        assert large_loops(lambda x, y, norm=norm: norm(x + F.dropout(y, 0.1)), (4, 16, 64), (4, 16, 64)) == (1, 1)


def test_a_norm_and_a_rotation_are_one_loop_each_way():
    angles = fastnn.randn(16, 8)
    assert large_loops(lambda x: text.rotate(text.rms(x), angles.cos(), angles.sin()), (4, 3, 16, 16)) == (1, 1)


@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm1d(32), lambda: nn.GroupNorm(4, 32)])
def test_a_channel_norm_with_any_activation_is_two_loops_each_way(norm):
    layer = norm()
    assert large_loops(lambda x: F.silu(layer(x.transpose(1, 2))).square(), (8, 50, 32)) == (2, 2)


def test_a_relu_after_a_residual_sum_keeps_bits():
    norm, x = nn.BatchNorm1d(64), fastnn.randn(1024, 64, requires_grad=True)

    def block(x):
        return F.relu(norm(x) + x.flip(0)) @ fastnn.ones(64, 1)

    compiled, results = Compiled(block), []
    for run in (lambda x: (block(x),), compiled):
        x.grad = None
        run(x)[0].square().sum().backward()
        results.append([x.grad.numpy()])
    assert_close(*results, 1e-5)
    loads = [
        each
        for step in schedules_of(compiled)[0].steps
        if isinstance(step, LoopStep)
        for each in step.lowered.loop.loads
    ]
    assert sum(each.is_bits for each in loads) == 1


MODELS = {
    "transformer": (lambda: nn.Sequential(*(text.TextbookBlock(16, 2, 8) for _ in range(8))), (4, 8, 16)),
    "convnet": (lambda: nn.Sequential(*(images.Inverted(8, 8, 3, 1, 4) for _ in range(8))), (4, 8, 6, 6)),
}


@pytest.mark.parametrize("name", MODELS)
def test_recomputing_blocks_saves_memory_and_keeps_every_bit(name, device):
    results, peaks = [], []
    for recompute in (False, True):
        fastnn.manual_seed(0)
        model, x = MODELS[name][0]().to(device), fastnn.randn(MODELS[name][1], device=device)
        with fastnn.autocast(enabled=device == "cuda"):
            program = CompiledProgram(Compiled(model).record(x), recompute)
            program([x])[0].square().sum().backward()
        results.append(
            [each.numpy().tobytes() for each in (*(each.grad for each in model.parameters()), *model.buffers())]
        )
        ((schedule, _),) = program.schedules.values()
        peaks.append(peak_bytes(schedule.steps) - sum(4 * each.numel() for each in model.parameters()))
    assert results[0] == results[1]
    assert peaks[1] < 0.5 * peaks[0]


def test_a_write_in_place_waits_for_the_reads_before_it():
    def shift(x):
        before = state * 2
        state[1:] = state[:-1] + x
        return before + state

    state = fastnn.tensor(np.arange(5.0))
    assert Compiled(shift)(fastnn.tensor(np.ones(4)))[0].tolist() == [0, 3, 6, 9, 12]
    assert state.tolist() == [0, 1, 2, 3, 4]
