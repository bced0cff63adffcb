"""From LLVM IR to a function's address, with the machine code cached on disk."""

import contextlib
import ctypes
import functools
import hashlib
import threading
from typing import NamedTuple

import llvmlite
from llvmlite import binding as llvm

from fastnn.core.cache import cache_root
from fastnn.files import atomic

_PASSES = ("sroa", "instruction_combine", "loop_rotate", "simplify_cfg")  # the IR is vectorised already
_DIGEST = hashlib.sha256().digest_size
_lock = threading.Lock()


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512bw" in features else 32 if "+avx" in features else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


@functools.cache
def processor() -> Processor:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def _machine(target: Processor) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(target.name, target.features, opt=2, jit=True)


_compiler = functools.cache(_machine)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(processor()))  # it owns its machine
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # a worker may still run its code while Python shuts down
    return engine


def machine_code(source: str, target: Processor) -> bytes:
    machine, module = _compiler(target), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return machine.emit_object(module)


def cached_machine_code(source: str, key: str) -> bytes:
    """A file ends in a digest of its name and its code, so one that is damaged or from elsewhere is made again."""
    path = cache_root() / "kernels" / "cpu" / f"{key}.o"

    def signed(code: bytes) -> bytes:
        return code + hashlib.sha256(key.encode() + code).digest()

    with contextlib.suppress(OSError):
        if (stored := path.read_bytes()) == signed(stored[:-_DIGEST]):
            return stored[:-_DIGEST]
    code = machine_code(source, processor())
    with contextlib.suppress(OSError), atomic(path, durable=False) as written:  # it only saves time
        written.write_bytes(signed(code))
    return code


def key_of(source: str, target: Processor) -> str:
    return hashlib.sha256(repr((source, target, llvmlite.__version__, _PASSES)).encode()).hexdigest()[:40]


_addresses: dict[str, int] = {}


def load(source: str) -> int:
    """The address of the function `kernel`."""
    key = key_of(source, processor())
    with _lock:
        if key not in _addresses:
            code = cached_machine_code(source.replace("@kernel(", f"@kernel_{key}("), key)
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
            _addresses[key] = _engine().get_function_address(f"kernel_{key}")
    return _addresses[key]
