"""Generations of GPU, as the rules that choose kernels see them. Every such rule asks `runtime.generation`."""

from typing import NamedTuple

from fastnn.errors import DeviceUnavailableError


class Generation(NamedTuple):
    capability: int
    shared_bytes: int  # the most that a block may have


GENERATIONS = {
    "turing": Generation(75, 64 << 10),
    "ampere": Generation(80, 163 << 10),
    "ada": Generation(89, 99 << 10),
    "hopper": Generation(90, 227 << 10),
    "blackwell": Generation(100, 227 << 10),
    "blackwell-rtx": Generation(120, 99 << 10),
}

_chosen = "auto"


def choose_kernels_for(generation: str) -> None:
    """From here on, choose kernels as for another generation of GPU, or with `auto` for the card's own."""
    global _chosen
    if generation != "auto" and generation not in GENERATIONS:
        raise ValueError(f"unknown generation {generation!r}: use auto, {', '.join(GENERATIONS)}")
    _chosen = generation


def chosen_on(card: Generation) -> Generation:
    wanted = GENERATIONS.get(_chosen, card)
    # Only Hopper runs Hopper's kernels. Those of later cards need no more than Ampere has.
    if card.capability != 90 if wanted.capability == 90 else card.capability < min(wanted.capability, 80):
        raise DeviceUnavailableError(
            f"a card of compute capability {card.capability / 10} cannot run the kernels of {_chosen}: "
            "set compute.generation to auto",
            ("compute", "generation"),
        )
    return Generation(wanted.capability, min(wanted.shared_bytes, card.shared_bytes))
