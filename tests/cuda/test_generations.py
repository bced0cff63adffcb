"""Cards and installs other than the one at hand."""

import os
import subprocess
import sys

import pytest

import fastnn
from fastnn.core import backend as backends
from fastnn.cuda import dnn, generations
from fastnn.cuda.backend import CudaBackend
from fastnn.errors import DeviceUnavailableError
from tests.cuda.test_attention import CASES
from tests.cuda.test_parity import evaluate
from tests.emulator import IdleRuntime


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr(generations, "_chosen", "auto")
    return fastnn.cuda.choose_kernels_for


@pytest.mark.parametrize("generation", ["ampere", "ada", "blackwell", "blackwell-rtx"])
def test_attention_asks_only_for_what_a_generation_has(generation, choose, monkeypatch):
    monkeypatch.setitem(backends._backends, "cuda:0", CudaBackend(runtime := IdleRuntime()))
    choose(generation)
    for case in CASES.values():
        evaluate(case, "cuda", fastnn.bfloat16, fastnn.bfloat16)
    kernels = [each for each in runtime.launchables if hasattr(each, "instance")]
    assert any("Ampere" in each.instance for each in kernels)
    assert not [each for each in kernels if "Hopper" in each.instance or "hopper.cuh" in each.source]
    assert max(each.shared_bytes for each in kernels) <= generations.GENERATIONS[generation].shared_bytes
    if generation.startswith("blackwell"):
        assert "attention backward" not in [each.label for each in runtime.launchables]


@pytest.mark.parametrize(("card", "wanted"), [("ada", "hopper"), ("blackwell", "hopper"), ("turing", "ampere")])
def test_a_generation_that_the_card_cannot_run_is_refused(card, wanted, choose):
    choose(wanted)
    with pytest.raises(DeviceUnavailableError, match=f"cannot run the kernels of {wanted}"):
        generations.chosen_on(generations.GENERATIONS[card])


def test_blackwell_needs_a_later_cudnn(monkeypatch):
    monkeypatch.setattr(dnn, "version", lambda: "9.17.0")
    dnn.require_version(90)
    with pytest.raises(DeviceUnavailableError, match=r"install 9\.18\.1 or newer"):
        dnn.require_version(120)


def test_the_wheels_are_taken_before_a_systems_cuda_12(tmp_path):
    pytest.importorskip("nvidia.cudnn", reason="needs the cuda extra")
    source = 'extern "C" unsigned long cudnnGetVersion() { return 90000; }'
    for name in ("libcudnn.so.9", "libcudart.so.12"):
        subprocess.run(["g++", "-shared", "-x", "c++", "-", "-o", tmp_path / name], input=source, text=True, check=True)
    environment = {**os.environ, "LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    environment.pop("CUDNN_FRONTEND_CUDART_LIB_NAME", None)
    code = "from fastnn.cuda import dnn; dnn.require_version(90); print(open('/proc/self/maps').read())"
    loaded = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert "libcudart.so.12" not in loaded.stdout
