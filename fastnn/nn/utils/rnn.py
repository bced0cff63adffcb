"""Batches of sequences that differ in length."""

from collections.abc import Sequence
from typing import NamedTuple

from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError
from fastnn.nn.functional import pad
from fastnn.ops.constructors import arange, as_tensor
from fastnn.ops.functions import stack


class PackedSequence(NamedTuple):
    """It stays padded, so its shapes depend on no value, and a step that uses it can be recorded."""

    padded: Tensor  # (time, batch, ...)
    lengths: Tensor

    def active(self) -> Tensor:
        """(time, batch): which steps count."""
        return arange(len(self.padded), device=self.padded.device).unsqueeze(1) < self.lengths.to(self.padded.device)

    @property
    def data(self) -> Tensor:
        """The steps that count, in PyTorch's order: time by time, the longest sequence first."""
        order = self.lengths.to(self.padded.device).argsort(descending=True)
        return self.padded[:, order][self.active()[:, order]]

    def to(self, device: str) -> "PackedSequence":
        return PackedSequence(self.padded.to(device), self.lengths)


def _grown(x: Tensor, length: int, value: float, side: str = "right") -> Tensor:
    extra = length - len(x)
    return pad(x, (0, 0) * (x.ndim - 1) + ((0, extra) if side == "right" else (extra, 0)), value=value)


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side must be left or right, not {padding_side!r}")
    longest = max(map(len, sequences))
    return stack([_grown(each, longest, padding_value, padding_side) for each in sequences], int(not batch_first))


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """The lengths may come in any order."""
    packed = PackedSequence(input.transpose(0, 1) if batch_first else input, as_tensor(lengths))
    if packed.lengths.shape != packed.padded.shape[1:2]:
        raise ShapeError(f"{packed.padded.shape[1]} sequences need as many lengths, not shape {packed.lengths.shape}")
    return packed


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    return pack_padded_sequence(pad_sequence(sequences), [len(each) for each in sequences])


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Without `total_length`, it reads the longest length on the host."""
    active = sequence.active()
    padded = sequence.padded.where(active.reshape(active.shape + (1,) * (sequence.padded.ndim - 2)), padding_value)
    length = int(sequence.lengths.max()) if total_length is None else total_length
    padded = _grown(padded.to(sequence.padded.dtype), length, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, sequence.lengths
