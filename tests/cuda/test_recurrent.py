"""Recurrent layers' two GPU forms, against float64 on the CPU."""

import pytest

from fastnn.core import dtypes
from fastnn.core.cases import Case, Floats, Integers
from fastnn.ops.recurrent import Gru, Lstm, Rnn
from tests.cuda.test_parity import assert_parity, evaluate

pytestmark = pytest.mark.gpu


def case(op, steps, batch, width, skipping=False):
    state, gates = (batch, width), op.gates * width
    more = {Lstm: [state], Gru: [(gates,)], Rnn: []}[type(op)]
    active = Integers((steps, batch), 4, bool) if skipping else None
    return Case(op, (steps, batch, gates), Floats((gates, width), scale=0.7 * width**-0.5), state, *more, active)


CASES = {
    "lstm": case(Lstm(), 5, 11, 37, skipping=True),
    "gru": case(Gru(), 4, 3, 70),
    "rnn": case(Rnn(), 6, 20, 24, skipping=True),
    "many_samples": case(Gru(), 2, 1100, 9, skipping=True),
}
CROWDED = {
    "lstm": case(Lstm(), 40, 64, 512),
    "odd": case(Lstm(), 35, 20, 650, skipping=True),
    "wide": case(Lstm(), 6, 50, 1024),
    "widest": case(Lstm(), 3, 40, 2560),
    "gru": case(Gru(), 50, 250, 200),
    "rnn": case(Rnn(), 100, 1, 1000),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_small_layers(name, dtype):
    assert_parity(CASES[name], dtype)


@pytest.mark.real_gpu
@pytest.mark.parametrize("name", CROWDED)
def test_layers_over_many_blocks_are_right_and_repeat(name):
    assert_parity(CROWDED[name], "float16")
    first, second = (evaluate(CROWDED[name], "cuda", dtypes.bfloat16, dtypes.bfloat16) for _ in range(2))
    assert [each.tobytes() for each in first] == [each.tobytes() for each in second]
