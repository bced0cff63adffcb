"""Argument handling that layers and functions share."""

from collections.abc import Sequence

Size = int | Sequence[int]


def refuse(owner: str, **used: object) -> None:
    """An argument of PyTorch's that is not supported raises; it is never ignored."""
    for name, is_used in used.items():
        if is_used:
            raise NotImplementedError(f"{owner} does not support this value of `{name}`")
