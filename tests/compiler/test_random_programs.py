"""Compiled programs against the same ops run one by one, forward and backward."""

import pytest

import fastnn
from fastnn.step.compile import Compiled
from tests.compiler.programs import LARGE_SHAPES, Program, assert_close, results

TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 2.4e-2}


@pytest.mark.parametrize("seed", range(150))
def test_the_passes_change_no_result(seed, interpreted):
    program = Program(seed)
    right = results(program, program, "cpu", fastnn.float64)
    compiled = Compiled(program)
    assert_close(results(program, compiled, "cpu", fastnn.float64), right, 1e-12)
    assert compiled.recordable


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_generated_kernels(seed, dtype):
    """A gradient that nearly cancels keeps few digits, so the unfused ops' own error is allowed too."""
    shapes = {"shapes": LARGE_SHAPES} if seed % 3 else {}
    reference, program = Program(seed, length=7, **shapes), Program(seed, length=7, **shapes)
    right = results(reference, reference, "cpu", fastnn.float64)
    unfused = results(program, program, "cuda", getattr(fastnn, dtype))
    assert_close(results(program, Compiled(program), "cuda", getattr(fastnn, dtype)), right, TOLERANCES[dtype], unfused)
