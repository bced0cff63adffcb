"""The training loop, the run folder and checkpoints."""

from typing import Any

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    # On first use, so that reading a checkpoint does not import the whole trainer.
    if name == "train":
        from fastnn.trainer.run import train

        return train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
