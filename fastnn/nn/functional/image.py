"""Rearranging, warping and normalising images, in terms of other functions."""

import itertools
from collections.abc import Sequence

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor
from fastnn.errors import ShapeError
from fastnn.nn.arguments import refuse
from fastnn.nn.functional.norm import group_norm
from fastnn.ops.constructors import linspace, ones_like
from fastnn.ops.functions import meshgrid, stack


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    stored = {"running_mean": running_mean is not None, "running_var": running_var is not None}
    refuse("instance_norm", **stored, use_input_stats=not use_input_stats)
    return group_norm(input, input.size(1), weight, bias, eps)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Depth-to-space."""
    (*batch, channels, height, width), side = input.shape, upscale_factor
    if channels % side**2:
        raise ShapeError(f"pixel_shuffle: {channels} channels do not make blocks of {side}×{side}")
    blocks = input.reshape(*batch, channels // side**2, side, side, height, width).movedim((-4, -3), (-3, -1))
    return blocks.reshape(*batch, channels // side**2, height * side, width * side)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Space-to-depth."""
    (*batch, channels, height, width), side = input.shape, downscale_factor
    if height % side or width % side:
        raise ShapeError(f"pixel_unshuffle: a {height}×{width} image cannot be cut into blocks of {side}×{side}")
    blocks = input.reshape(*batch, channels, height // side, side, width // side, side).movedim((-3, -1), (-4, -3))
    return blocks.reshape(*batch, channels * side**2, height // side, width // side)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    if len(size) != 4 or theta.shape != (size[0], 2, 3):
        raise ShapeError(f"affine_grid needs matrices (N, 2, 3) and a size (N, C, H, W), not {theta.shape} and {size}")
    ends = [(length - 1) / max(length - bool(align_corners), 1) for length in size[2:]]
    lines = (
        linspace(-end, end, n, dtype=theta.dtype, device=theta.device) for end, n in zip(ends, size[2:], strict=True)
    )
    y, x = meshgrid(*lines)
    return (stack([x, y, ones_like(x)], -1).flatten(0, 1) @ theta.mT).unflatten(1, size[2:])


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """`grid` holds (x, y) for each output pixel, from -1 to 1 across the image."""
    refuse(
        "grid_sample", mode=mode not in ("bilinear", "nearest"), padding_mode=padding_mode not in ("zeros", "border")
    )
    if input.ndim != 4 or grid.ndim != 4 or (len(grid), grid.shape[3]) != (len(input), 2):
        raise ShapeError(f"grid_sample needs (N, C, H, W) and (N, H, W, 2), and got {input.shape} and {grid.shape}")

    def taps(place: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        """Along one axis, the pixels that each output reads, and their weights."""
        place = (place + 1) * (size - 1) / 2 if align_corners else ((place + 1) * size - 1) / 2
        place = place.clamp(0, size - 1) if padding_mode == "border" else place
        low = place.detach().floor() if mode == "bilinear" else place.detach().round()
        near = [(low, 1 + low - place), (low + 1, place - low)] if mode == "bilinear" else [(low, ones_like(low))]
        return [(at.clamp(0, size - 1).long(), weight * ((at >= 0) & (at < size))) for at, weight in near]

    (height, width), pixels = input.shape[2:], input.permute(0, 2, 3, 1).flatten(1, 2)
    x, y = grid.to(dtypes.accumulator(grid.dtype)).flatten(1, 2).split(1, -1)
    terms = [
        pixels.take_along_dim(row * width + column, 1) * (down * across)
        for (row, down), (column, across) in itertools.product(taps(y, height), taps(x, width))
    ]
    return sum(terms[1:], terms[0]).unflatten(1, grid.shape[1:3]).permute(0, 3, 1, 2)
