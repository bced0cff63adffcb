"""What can be checked with NVIDIA's libraries and no GPU: every kernel compiles, and cuDNN accepts our graphs."""

import re

import numpy as np
import pytest

import fastnn
from fastnn.core import backend as backends
from fastnn.core.op import OPS
from fastnn.cuda import compiler, generations
from fastnn.cuda.backend import CudaBackend
from fastnn.cuda.dnn import AttentionProblem, ConvolutionProblem
from fastnn.cuda.launch import KernelProblem
from tests.compiler import test_epilogues
from tests.cuda import steps, test_attention, test_recurrent
from tests.cuda.test_parity import LARGER, evaluate
from tests.emulator import IdleRuntime

pytest.importorskip("cupy", reason="needs the cuda extra")
pytestmark = pytest.mark.xdist_group("compile")


@pytest.fixture(scope="module")
def problems():
    runtime = IdleRuntime()
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setitem(backends._backends, "cuda:0", CudaBackend(runtime))
        cases = [case for name, op in OPS.items() if name != "transfer" for case in op.cases()]
        for case in [*cases, *LARGER.values(), *test_attention.CASES.values(), *test_recurrent.CASES.values()]:
            evaluate(case, "cuda", fastnn.bfloat16, fastnn.bfloat16)
        test_epilogues.run_mlp("cuda", fastnn.bfloat16)
        steps.touch_the_other_kernels()
        patch.setattr(generations, "_chosen", "ampere")
        for name in ("wide", "padding"):
            evaluate(test_attention.CASES[name], "cuda", fastnn.bfloat16, fastnn.bfloat16)
    return runtime.problems


def compile_together(problems, capability):
    """One program for each file: starting NVRTC costs more than an instance does."""
    for source in {problem.source for problem in problems}:
        instances = [problem.instance for problem in problems if problem.source == source]
        binary, _ = compiler.compile_kernels(source, instances, capability)
        assert binary.startswith(b"\x7fELF")


def test_every_kernel_and_formula_compiles(problems):
    kernels = {
        (each.file, each.name, each.functions, each.title): each for each in problems if isinstance(each, KernelProblem)
    }
    declared = {
        (path.name, name)
        for path in compiler.KERNELS.glob("*.cu")
        for name in re.findall(
            r"__global__ void\s+(?:__launch_bounds__\([^)]*\)\s+)?(?:\$\S+ )?(\w+)", path.read_text()
        )
    }
    assert {key[:2] for key in kernels} == declared
    rules = {each.template: each for each in problems if getattr(each, "name", "") == "apply_update"}
    compile_together({*kernels.values(), *rules.values()}, 90)


def test_a_kernel_compiles_for_a_card_without_bf16(problems):
    compile_together([each for each in problems if getattr(each, "name", "") == "fused"][:1], 75)


def test_flash_attention_compiles_for_ampere(problems):
    kernels = [each for each in problems if "<Ampere" in getattr(each, "instance", "")]
    assert kernels
    compile_together(kernels[:1], 80)


def test_cudnn_accepts_every_graph(problems):
    graphs = [each for each in problems if isinstance(each, ConvolutionProblem | AttentionProblem)]
    assert len({each.label for each in graphs}) == 5
    for problem in graphs:
        problem.describe(sm_version=80 if isinstance(problem, AttentionProblem) else 90)
