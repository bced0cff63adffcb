"""Whether a launcher started this process as one of several."""

import functools
import os

from fastnn.errors import UserError
from fastnn.trainer.world import World

# What mpiexec (Open MPI, then MPICH and Intel MPI, then MVAPICH) and srun set. A batch script that calls
# no launcher has SLURM_NTASKS, but no step.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "SLURM_PROCID")


def launched() -> tuple[str, int, int] | None:
    """The variable that tells, this process's rank, and the number of ranks."""
    for size, rank in zip(_SIZES, _RANKS, strict=True):
        if os.environ.get(size, "").isdecimal() and os.environ.get(rank, "").isdecimal():
            return size, int(os.environ[rank]), int(os.environ[size])
    return None


def is_leader() -> bool:
    return (found := launched()) is None or found[1] == 0


def refuse_launcher(command: str) -> None:
    """For a command of which each rank would start a copy, all on the same GPU and files."""
    if (found := launched()) and found[2] > 1:
        raise UserError(f"only `train` shares its work among ranks: run `{command}` with no launcher, or as one task")


def join_world() -> World:
    found = launched()
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("under torchrun each process would train alone: use `mpiexec -n N fastnn train ...`, or srun")
    return World() if found is None or found[2] == 1 else _mpi_world(*found)


@functools.cache
def _mpi_world(variable: str, rank: int, size: int) -> World:
    from fastnn.trainer.parallel.mpi import MpiWorld

    return MpiWorld(variable, rank, size)
