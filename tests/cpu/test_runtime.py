"""Threads, the cache of machine code, other processors, and the container's limit."""

import threading

import numpy as np
import pytest
from llvmlite import binding as llvm
from threadpoolctl import ThreadpoolController

from fastnn.bench.measure import assemble_source
from fastnn.core import arrays
from fastnn.core.cpu import CpuBackend, container_limits
from fastnn.cpu import fused, gemm_kernels, jit, own_threads, threads
from fastnn.cpu.threads import pool
from tests.ops.reference import normal

SMALL = {
    "cnn-small": ["train.batch_size=16", "model.channels=[8, 16]", "model.hidden=16"],
    "gpt-mini": ["model.depth=1", "model.width=64", "model.dropout=0.1"],
}


def trained(workload, *overrides):
    step = assemble_source(workload, True, ["device=cpu", *SMALL[workload], *overrides]).step
    for _ in range(3):
        step.run()
    return step


@pytest.mark.parametrize("workload", SMALL)
def test_training_follows_numpy_and_has_the_same_bits_on_any_number_of_threads(workload, monkeypatch):
    monkeypatch.setattr(pool(), "_blas", [])
    weights = []
    for count in (1, 3):
        monkeypatch.setattr(pool(), "_cores", count)
        step = trained(workload)
        weights.append(step.optimizer.flat.values.tobytes())
        assert step.schedules and pool().size == count
    assert weights[0] == weights[1]
    plain = trained(workload, "compute.fusion=false")
    np.testing.assert_allclose(*([record[1:3] for record in each.collect()()] for each in (step, plain)), 1e-4)


def test_a_small_model_stays_in_numpy(monkeypatch):
    monkeypatch.undo()
    assert CpuBackend.least_to_compile and not trained("cnn-small", "train.batch_size=2").schedules


def test_several_threads_of_the_users_may_compute_at_once(monkeypatch):
    monkeypatch.setattr(pool(), "size", 3)
    a, b, results = normal(400, 64).astype(np.float32), normal(64, 200).astype(np.float32), []
    callers = [
        threading.Thread(target=lambda: results.extend(arrays.gemm.forms["llvm"](a, b).tobytes() for _ in range(20)))
        for _ in range(3)
    ]
    for each in callers:
        each.start()
    for each in callers:
        each.join()
    assert len(results) == 60 and len(set(results)) == 1


def test_blas_lends_its_threads_and_gets_them_back():
    blas = ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=2):
        with own_threads(), own_threads():
            assert pool().size <= 2 and {library.num_threads for library in pool()._blas} <= {1}
        assert {library.num_threads for library in blas.lib_controllers} <= {2}


SOURCE = "define void @kernel() {\nret void\n}"


@pytest.mark.parametrize("damage", [lambda code: b"", lambda code: code[:-40], lambda code: b"?" + code[1:]])
def test_a_damaged_file_of_the_cache_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNN_CACHE", str(tmp_path))
    code = jit.cached_machine_code(SOURCE, "key")
    assert jit.cached_machine_code("not compiled again", "key") == code
    (path,) = tmp_path.rglob("*.o")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert jit.cached_machine_code(SOURCE, "key") == code and path.read_bytes() == whole


def test_code_for_another_processor_or_kernel_is_not_taken(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNN_CACHE", str(tmp_path))
    here = jit.processor()
    assert jit.key_of(SOURCE, here) != jit.key_of(SOURCE, here._replace(features=""))
    foreign = jit.cached_machine_code(SOURCE.replace("kernel", "other"), "theirs")
    (path,) = tmp_path.rglob("*.o")
    path.rename(path.with_stem("ours"))
    assert jit.cached_machine_code(SOURCE, "ours") != foreign


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTNN_CACHE", str(tmp_path / "file"))
    assert jit.cached_machine_code(SOURCE, "key")


@pytest.mark.parametrize(
    "target",
    [
        jit.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
        jit.Processor("arm64-apple-darwin", "apple-m1", "+neon"),
        jit.Processor("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma"),
    ],
    ids=lambda target: target.triple,
)
def test_a_step_compiles_for_other_machines(target, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    steps = [step for schedule, _ in trained("gpt-mini").schedules.values() for step in schedule.steps]
    monkeypatch.setattr(jit, "processor", lambda: target)
    built = []
    monkeypatch.setattr(jit, "load", lambda source: built.append(jit.machine_code(source, target)))
    for loop in [step.lowered.loop for step in steps if hasattr(step, "lowered")][:8]:
        fused.CompiledLoop(loop)
    gemm_kernels.tiled.__wrapped__(gemm_kernels.Tile("float", target.vector_bytes // 4, 6, 2, True), "transpose")
    jit.load(threads._serve_source())
    assert len(built) >= 10 and all(built)


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000\n", "pod/cpu.max": "400000 100000\n"}, [4]),
        (
            "3:cpu,cpuacct:/box",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            [1],
        ),
        ("3:cpu:/\n2:memory:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_a_containers_limit(membership, files, limits, tmp_path):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(container_limits(tmp_path, tmp_path / "membership")) == limits
