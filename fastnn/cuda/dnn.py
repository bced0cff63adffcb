"""Convolution and attention through cuDNN's graph API."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from packaging.version import Version

from fastnn.core import dtypes
from fastnn.core.backend import Shape
from fastnn.core.dtypes import DType
from fastnn.cuda.plan import Launchable, Plan, Stream
from fastnn.errors import DeviceUnavailableError, RunError
from fastnn.ops.window import Window

if TYPE_CHECKING:
    from fastnn.cuda.runtime import Runtime

_OLDEST, _OLDEST_ON_BLACKWELL = "9.15.1", "9.18.1"
_WORKSPACE_BYTES = 1 << 30  # for a convolution
_LEAST_CHANNEL_PAIRS = 64  # inputs × outputs: with fewer, tensor cores work mostly on padding
_loading = threading.Lock()


@functools.cache
def _library() -> ModuleType:
    """Left alone, the frontend misses wheels outside the main site-packages, and prefers a system's CUDA 12."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    with _loading:
        try:
            # cuDNN asks for the middle two by name, and so gets these.
            cudart, _, _, library = map(load_nvidia_dynamic_lib, ("cudart", "cublasLt", "nvrtc", "cudnn"))
        except DynamicLibNotFoundError as error:
            raise DeviceUnavailableError(f"{str(error).splitlines()[0]}; see `fastnn doctor`") from error
        if cudart.abs_path:
            os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", cudart.abs_path)
        import cudnn

        cudnn._pybind_module._set_dlhandle_cudnn(library._handle_uint)
    return cudnn


def version() -> str:
    return _library().backend_version_string()


def require_version(capability: int) -> None:
    oldest = _OLDEST_ON_BLACKWELL if capability >= 100 else _OLDEST
    if Version(version()) < Version(oldest):
        raise DeviceUnavailableError(
            f"cuDNN {version()} is too old for this card: install {oldest} or newer; see `fastnn doctor`"
        )


@functools.cache
def _handle(device: int, user: int) -> int:
    """Each building thread, and each stream, has its own."""
    return _library().create_handle()


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # in elements
    dtype: DType


def _data_type(dtype: DType) -> object:
    names = {"bfloat16": "BFLOAT16", "float16": "HALF", "float32": "FLOAT"}
    return getattr(_library().data_type, names[dtype.name])


@dataclass(frozen=True)
class _GraphDescriptor(Launchable):
    """Its arguments are a pointer for each of `layouts`: the inputs, then the outputs."""

    layouts: tuple[Layout, ...]
    deterministic: bool

    @property
    def output_count(self) -> int:
        return 1

    @property
    def wants_tensor_cores(self) -> bool:
        return False

    def connect(self, graph: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def restrict(self, graph: Any) -> None:
        """Rule out the plans that will not do."""

    def describe(self, **options: object) -> Any:
        """The validated graph. With `sm_version`, that needs no GPU."""
        real = _data_type(dtypes.float32)
        io = _data_type(self.layouts[0].dtype)
        graph = _library().pygraph(io_data_type=io, intermediate_data_type=real, compute_data_type=real, **options)
        count = len(self.layouts) - self.output_count
        inputs = [
            graph.tensor(dim=list(shape), stride=list(strides), data_type=_data_type(dtype), uid=uid)
            for uid, (shape, strides, dtype) in enumerate(self.layouts[:count], 1)
        ]
        outputs = zip(self.connect(graph, inputs), self.layouts[count:], strict=True)
        for uid, (output, (shape, strides, dtype)) in enumerate(outputs, count + 1):
            output.set_output(True).set_dim(list(shape)).set_stride(list(strides)).set_data_type(_data_type(dtype))
            output.set_uid(uid)
        graph.validate()
        return graph

    def build(self, runtime: Runtime) -> Plan:
        require_version(runtime.capability)
        plan = self._first_plan(runtime, on_tensor_cores=True) if self.wants_tensor_cores else None
        if not (plan := plan or self._first_plan(runtime)):
            raise RunError(f"cuDNN has no kernel for {self}: set compute.{self.label.split()[0]} to explicit")
        return plan

    def _first_plan(self, runtime: Runtime, on_tensor_cores: bool = False) -> Plan | None:
        cudnn = _library()
        try:
            graph = self.describe(handle=_handle(runtime.index, threading.get_ident()))
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        except cudnn.cudnnGraphNotSupportedError:
            return None
        self.restrict(graph)
        if on_tensor_cores:
            graph.select_numeric_notes([cudnn.numerical_note.TENSOR_CORE])

        def run(index: int, pointers: Sequence[int], workspace: int, stream: Stream) -> None:
            handle = _handle(runtime.index, stream.ptr)
            cudnn.set_stream(handle, stream.ptr)
            graph.execute_plan_at_index(dict(enumerate(pointers, 1)), workspace, index, handle)

        for index in range(graph.get_execution_plan_count()):
            try:
                graph.build_plan_at_index(index)
            except (cudnn.cudnnGraphNotSupportedError, NotImplementedError, ValueError):
                continue  # ruled out, or the engine declines on a closer look
            return Plan(functools.partial(run, index), graph.get_workspace_size_plan_at_index(index))
        return None


@dataclass(frozen=True)
class ConvolutionDescriptor(_GraphDescriptor):
    """Shapes read (N, C, H, W). By `direction`, the layouts are those of:

    forward: images, filters, result. images: gradient, filters, images. filters: images, gradient, filters.
    """

    direction: Literal["forward", "images", "filters"]
    window: Window
    tf32: bool

    @property
    def label(self) -> str:
        return f"convolution {self.direction}"

    @property
    def wants_tensor_cores(self) -> bool:
        """For a wide dilation or few channels, cuDNN's heuristic puts a plan first that is many times slower."""
        filters = self.layouts[2 if self.direction == "filters" else 1]
        return (filters.dtype in dtypes.HALVES or self.tf32) and math.prod(filters.shape[:2]) >= _LEAST_CHANNEL_PAIRS

    @property
    def flops(self) -> int:
        result, filters = {"forward": (2, 1), "images": (0, 1), "filters": (1, 2)}[self.direction]
        return 2 * math.prod(self.layouts[result].shape) * math.prod(self.layouts[filters].shape[1:])

    def connect(self, graph: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        geometry = {name: list(getattr(self.window, name)) for name in ("padding", "stride", "dilation")}
        if self.direction == "forward":
            return [graph.conv_fprop(image=inputs[0], weight=inputs[1], **geometry)]
        if self.direction == "images":
            return [graph.conv_dgrad(loss=inputs[0], filter=inputs[1], **geometry)]
        return [graph.conv_wgrad(image=inputs[0], loss=inputs[1], **geometry)]

    def restrict(self, graph: Any) -> None:
        note = _library().numerical_note
        barred = [note.DOWN_CONVERT_INPUTS, note.REDUCED_PRECISION_REDUCTION]
        if self.deterministic:
            barred.append(note.NONDETERMINISTIC)
        if self.layouts[0].dtype == dtypes.float32 and not self.tf32:
            barred += [note.TENSOR_CORE, note.WINOGRAD, note.FFT]
        graph.deselect_numeric_notes(barred)
        graph.deselect_workspace_greater_than(_WORKSPACE_BYTES)


@dataclass(frozen=True)
class AttentionDescriptor(_GraphDescriptor):
    """The inputs are q, k, v, then for `backward` the result, its gradient and the softmax statistics.
    The outputs are the result and statistics, or the three gradients."""

    backward: bool
    causal: bool
    scale: float

    @property
    def label(self) -> str:
        return "attention backward" if self.backward else "attention forward"

    @property
    def flops(self) -> int:
        gemm = 2 * math.prod(self.layouts[0].shape) * self.layouts[1].shape[2]
        return (5 if self.backward else 2) * gemm // (2 if self.causal else 1)

    @property
    def output_count(self) -> int:
        return 3 if self.backward else 2

    def connect(self, graph: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        named = dict(zip(("q", "k", "v", "o", "dO", "stats")[: 6 if self.backward else 3], inputs, strict=False))
        options = {**named, "attn_scale": self.scale, "use_causal_mask": self.causal}
        if self.backward:
            return graph.sdpa_backward(use_deterministic_algorithm=self.deterministic, **options)
        return graph.sdpa(generate_stats=True, **options)
