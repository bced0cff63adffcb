"""What can be checked with NVIDIA's libraries and no GPU: every kernel compiles, and cuDNN accepts our graphs."""

import re

import numpy as np
import pytest

import fastnn
from fastnn.core import backend as backends
from fastnn.core.op import OPS
from fastnn.cuda import compiler, generations
from fastnn.cuda.backend import CudaBackend
from fastnn.cuda.dnn import AttentionDescriptor, ConvolutionDescriptor
from fastnn.cuda.launch import KernelInstance
from fastnn.cuda.ops import flash_attention
from tests.compiler import test_fused_gemms
from tests.cuda import steps, test_attention, test_recurrent, test_split_gemm
from tests.cuda.test_parity import LARGER, evaluate
from tests.emulator import IdleRuntime

pytest.importorskip("cupy", reason="needs the cuda extra")
pytestmark = pytest.mark.xdist_group("compile")


@pytest.fixture(scope="module")
def launchables():
    runtime = IdleRuntime()
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setitem(backends._backends, "cuda:0", CudaBackend(runtime))
        cases = [case for name, op in OPS.items() if name != "transfer" for case in op.cases()]
        for case in [*cases, *LARGER.values(), *test_attention.CASES.values(), *test_recurrent.CASES.values()]:
            evaluate(case, "cuda", fastnn.bfloat16, fastnn.bfloat16)
        test_fused_gemms.run_convolutions("cuda", fastnn.bfloat16, "oblong")
        test_fused_gemms.run_bottlenecks("cuda", fastnn.bfloat16)
        test_split_gemm.gradient_of("padded")
        with patch.context() as inner:
            inner.setattr(flash_attention, "_ONE_PASS_FILL", 0)
            evaluate(test_attention.ONE_PASS["padding"], "cuda", fastnn.bfloat16, fastnn.bfloat16)
        steps.touch_the_other_kernels()
        patch.setattr(generations, "_chosen", "ampere")
        for name in ("wide", "padding"):
            evaluate(test_attention.CASES[name], "cuda", fastnn.bfloat16, fastnn.bfloat16)
    return runtime.launchables


def compile_together(launchables, capability):
    """One program for each file: starting NVRTC costs more than an instance does."""
    for source in {launchable.source for launchable in launchables}:
        instances = [launchable.instance for launchable in launchables if launchable.source == source]
        binary, _ = compiler.compile_kernels(source, instances, capability)
        assert binary.startswith(b"\x7fELF")


def test_every_kernel_and_formula_compiles(launchables):
    kernels = {
        (each.file, each.name, each.functions, each.title): each
        for each in launchables
        if isinstance(each, KernelInstance)
    }
    declared = {
        (path.name, name)
        for path in compiler.KERNELS.glob("*.cu")
        for name in re.findall(r"__global__ void\s+(?:__\w+__\([^)]*\)\s+)*(\w+)", path.read_text())
    }
    assert {key[:2] for key in kernels} == declared
    rules = {each.template: each for each in launchables if getattr(each, "name", "") == "apply_update"}
    compile_together({*kernels.values(), *rules.values()}, 90)


def test_a_kernel_compiles_for_a_card_without_bf16(launchables):
    compile_together([each for each in launchables if getattr(each, "name", "") == "fused"][:1], 75)


def test_flash_attention_compiles_for_ampere(launchables):
    kernels = [each for each in launchables if "<Ampere" in getattr(each, "instance", "")]
    assert kernels
    compile_together(kernels[:1], 80)


def test_cudnn_accepts_every_graph(launchables):
    graphs = [each for each in launchables if isinstance(each, ConvolutionDescriptor | AttentionDescriptor)]
    assert len({each.label for each in graphs}) == 5
    for launchable in graphs:
        launchable.describe(sm_version=80 if isinstance(launchable, AttentionDescriptor) else 90)
