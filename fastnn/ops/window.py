"""The geometry of a sliding window, shared by convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastnn.errors import ShapeError

Pair = tuple[int, int]


def pair(value: int | Sequence[int]) -> Pair:
    values = (value, value) if isinstance(value, int | np.integer) else tuple(value)
    if len(values) not in (1, 2) or not all(isinstance(each, int | np.integer) for each in values):
        raise ShapeError(f"expected a whole number or a pair of them, and got {value!r}")
    return int(values[0]), int(values[-1])


@dataclass(frozen=True)
class Window:
    """Each field is (vertical, horizontal)."""

    size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def __post_init__(self) -> None:
        if min(*self.size, *self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            raise ShapeError(f"kernel size, stride and dilation must be 1 or more, padding 0 or more: {self}")

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def output_size(self, image: Sequence[int]) -> Pair:
        height, width = (
            (image[axis] + 2 * self.padding[axis] - self.dilation[axis] * (self.size[axis] - 1) - 1)
            // self.stride[axis]
            + 1
            for axis in (0, 1)
        )
        if min(height, width) < 1:
            raise ShapeError(
                f"a {self.size[0]}×{self.size[1]} window with padding {self.padding} does not fit in a "
                f"{image[0]}×{image[1]} image: use a smaller kernel, more padding or fewer pooling layers"
            )
        return height, width

    def mirrored(self) -> "Window | None":
        """With stride 1, the window that takes a result's gradient, through reversed filters, to the input's."""
        top, left = ((self.size[axis] - 1) * self.dilation[axis] - self.padding[axis] for axis in (0, 1))
        return replace(self, padding=(top, left)) if self.stride == (1, 1) and min(top, left) >= 0 else None

    def pad(self, images: np.ndarray, value: float = 0) -> np.ndarray:
        """Channels-last images with the padding around them."""
        if self.padding == (0, 0):
            return images
        framed = self.frame(images.shape, images.dtype, value)
        self.unpad(framed)[...] = images
        return framed

    def frame(self, shape: Sequence[int], dtype: np.dtype, value: float = 0) -> np.ndarray:
        count, height, width, channels = shape
        return np.full((count, height + 2 * self.padding[0], width + 2 * self.padding[1], channels), value, dtype)

    def unpad(self, framed: np.ndarray) -> np.ndarray:
        top, left = self.padding
        return framed[:, top : framed.shape[1] - top, left : framed.shape[2] - left]

    def patches(self, framed: np.ndarray) -> np.ndarray:
        """A view of padded images as (N, output rows, output columns, tap rows, tap columns, C)."""
        output = self.output_size(self.unpad(framed).shape[1:3])
        sample, row, column, channel = framed.strides
        steps = (row * self.stride[0], column * self.stride[1], row * self.dilation[0], column * self.dilation[1])
        return as_strided(framed, (len(framed), *output, *self.size, framed.shape[3]), (sample, *steps, channel))

    def tap_views(self, framed: np.ndarray) -> list[np.ndarray]:
        """For each tap, row by row, the pixels of padded images that it meets at every output position."""
        patches = self.patches(framed)
        return [patches[:, :, :, row, column] for row in range(self.size[0]) for column in range(self.size[1])]

    @property
    def overlaps(self) -> bool:
        """Whether a pixel may lie in more than one window."""
        return any((self.size[axis] - 1) * self.dilation[axis] >= self.stride[axis] for axis in (0, 1))
