"""The world of the ranks that a launcher started, over mpi4py."""

import functools
import logging
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from threadpoolctl import threadpool_limits

from fastnn.core.backend import Array, Backend
from fastnn.core.cpu import usable_cores
from fastnn.core.modes import no_grad
from fastnn.core.tensor import Tensor
from fastnn.errors import INTERRUPTED, RunError, UserError, diagnose
from fastnn.optional import require
from fastnn.step.train import TrainStep
from fastnn.terminal import escaped
from fastnn.trainer.environment import THREAD_VARIABLES
from fastnn.trainer.parallel.step import ParallelStep, Reducer
from fastnn.trainer.world import T, World

logger = logging.getLogger("fastnn")

_FAILURE = 1  # the tag of a rank's last message to the leader
_GRACE_SECONDS = 5.0  # for the leader to record a rank's failure, before that rank ends the job itself
_SPIN_SECONDS = 0.005


class RankFailedError(RunError):
    def __init__(self, rank: int, status: int, message: str) -> None:
        super().__init__(f"rank {rank}: {message}")
        self.status = status


def _load_mpi() -> ModuleType:
    require("mpi4py", "training under mpiexec or srun").rc.thread_level = "funneled"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"mpi4py found no MPI library ({str(error).splitlines()[0]}): load your cluster's MPI module or, for one "
            "machine, run `pip install mpich` and use its mpiexec"
        ) from None
    return MPI


class MpiWorld(World):
    """`variable` is the one by which the launcher says that this is rank `rank` of `size`."""

    def __init__(self, variable: str, rank: int, size: int) -> None:
        self.mpi = _load_mpi()
        self.all = self.mpi.COMM_WORLD
        self.library = " ".join(map(str, [(vendor := self.mpi.get_vendor())[0], ".".join(map(str, vendor[1]))]))
        if self.all.size != size:
            raise UserError(
                f"the launcher started {size} ranks ({variable}), but to mpi4py's {self.library} rank {rank} is one of "
                f"{self.all.size}: they are from different MPIs. Use that library's own mpiexec, or srun with the "
                "--mpi option that fits it, or point MPI4PY_LIBMPI at the launcher's libmpi.so"
            )
        self.rank, self.size = self.all.rank, size
        machine = self.all.Split_type(self.mpi.COMM_TYPE_SHARED)
        self.local_rank, self.local_size = machine.rank, machine.size
        machine.Free()
        self._libraries = {"mpi": self.library}
        self._reducer = functools.cache(self._make_reducer)

    def describe(self) -> dict[str, str]:
        return self._libraries

    def wait(self, requests: Sequence[object]) -> None:
        """MPI's own wait spins, which starves ranks that share a core, and is deaf to signals and failures."""
        started = time.monotonic()
        while not self.mpi.Request.Testall(requests):
            if time.monotonic() - started < _SPIN_SECONDS and hasattr(os, "sched_yield"):
                os.sched_yield()
                continue
            if self.leads and self.all.iprobe(tag=_FAILURE):
                raise RankFailedError(*self.all.recv(tag=_FAILURE))
            time.sleep(0.0002)

    def _meet(self) -> None:
        self.wait([self.all.Ibarrier()])

    def gather(self, value: T) -> list[T]:
        self._meet()
        return self.all.allgather(value)

    def adopt_leaders(self, tensors: Iterable[Tensor]) -> None:
        tensors = [tensor for tensor in tensors if tensor.numel()]
        copies = [
            np.asarray(each.numpy(), order="C") if self.leads else np.empty(each.shape, each.dtype) for each in tensors
        ]
        self.wait([self.all.Ibcast(copy.reshape(-1).view(np.uint8)) for copy in copies])
        with no_grad():
            for tensor, copy in zip(tensors, copies, strict=True) if not self.leads else ():
                tensor.copy_(copy)

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        if not self.leads:
            self._meet()
        yield
        if self.leads:
            self._meet()

    @contextmanager
    def job(self) -> Iterator[None]:
        level = logger.level
        if not self.leads:
            logger.setLevel(logging.ERROR)  # the leader gives the same notices
        try:
            with self._share_of_cores():
                yield
        except BaseException as error:
            self._abort(error)
        finally:
            logger.setLevel(level)

    def _share_of_cores(self) -> Any:
        """Left alone, each rank's BLAS starts a thread for every core of the machine."""
        if any(name in os.environ for name in THREAD_VARIABLES):
            return nullcontext()
        threads = max(1, min(usable_cores(), (os.cpu_count() or 1) // self.local_size))
        return threadpool_limits(threads)

    def _abort(self, error: BaseException) -> NoReturn:
        """An exception alone would leave the other ranks waiting for this one for ever."""
        status, message = _diagnose(error)
        try:
            if not self.leads and status != INTERRUPTED:
                request = self.all.isend((self.rank, status, message), dest=0, tag=_FAILURE)
                deadline = time.monotonic() + _GRACE_SECONDS
                while time.monotonic() < deadline:
                    request.Test()
                    time.sleep(0.01)
            where = "" if self.leads else f"rank {self.rank}: "
            print(f"error: {where}{escaped(message)}", file=sys.stderr, flush=True)
            time.sleep(0.2)  # for the launcher to pass that on
        finally:
            self.all.Abort(status)
            os._exit(status)  # some MPIs return while the launcher is still ending the job

    def train_step(self, loss: Any, optimizer: Any, *args: Any, **kwargs: Any) -> TrainStep:
        return ParallelStep(loss, optimizer, *args, world=self, reducer=self._reducer(optimizer.backend), **kwargs)

    def _make_reducer(self, backend: Backend) -> Reducer:
        kinds = self.gather(backend.device.partition(":")[0])
        if len(set(kinds)) > 1:
            raise UserError(f"rank {kinds.index('cpu')} found no GPU, and others did: see `fastnn doctor`", ("device",))
        if backend.device == "cpu":
            return HostReducer(self)
        from fastnn.cuda import nccl
        from fastnn.cuda.backend import CudaBackend

        assert isinstance(backend, CudaBackend)
        cards = self.gather((self.mpi.Get_processor_name(), nccl.card_id(backend)))
        if len(set(cards)) < self.size:
            logger.warning(
                "%d ranks share %d GPU(s). Gradients go through the host and MPI, with no graph replay, which is slow: "
                "start one rank for each GPU.",
                self.size,
                len(set(cards)),
            )
            return StagedReducer(self, backend)
        self._libraries["nccl"] = nccl.version()
        return nccl.NcclReducer(backend, self.rank, self.size, lambda value: self.gather(value)[0])


def _diagnose(error: BaseException) -> tuple[int, str]:
    if isinstance(error, RankFailedError):
        return error.status, str(error)
    status, message = diagnose(error)
    return status, "".join(traceback.format_exception(error)).strip() if logger.isEnabledFor(logging.DEBUG) else message


class HostReducer:
    """For NumPy arrays."""

    in_graph = True

    def __init__(self, world: MpiWorld) -> None:
        self.world, self._requests = world, list[Any]()

    def start(self, array: Array) -> None:
        self._requests.append(self.world.all.Iallreduce(self.world.mpi.IN_PLACE, array))
        self.world.mpi.Request.Testall(self._requests)  # MPI moves data only while it is being called

    def finish(self) -> None:
        requests, self._requests = self._requests, []
        self.world.wait(requests)


class StagedReducer:
    """For ranks that share a GPU, which NCCL refuses."""

    in_graph = False

    def __init__(self, world: MpiWorld, backend: Backend) -> None:
        self.host, self.backend = HostReducer(world), backend
        self._started: list[tuple[Array, Callable[[], np.ndarray]]] = []

    def start(self, array: Array) -> None:
        with self.backend.side_stream(array):
            self._started.append((array, self.backend.download_later(array)))

    def finish(self) -> None:
        started, self._started = self._started, []
        copies = [read() for _, read in started]
        for copy in copies:
            self.host.start(copy)
        self.host.finish()
        self.backend.join()
        for (array, _), copy in zip(started, copies, strict=True):
            self.backend.write(array, copy)
