"""Crops of many sizes, resized to one."""

from typing import NamedTuple, Protocol

import numpy as np

from fastnn.core.backend import Kernel

FILTERS = ("bilinear", "bicubic")


@Kernel
def resize_crops(packed: np.ndarray, crops: np.ndarray, interpolation: str, out: np.ndarray) -> None:
    """Fill uint8 `out` (N, H, W, 3) by one of `FILTERS`, with antialiasing: as Pillow, but rounding only once.

    `packed` holds RGB bytes. A row of int64 `crops` is one's first byte, height and width, and the bytes between rows.
    """
    from PIL import Image

    size, chosen = (out.shape[2], out.shape[1]), Image.Resampling[interpolation.upper()]
    for row, (start, height, width, pitch) in enumerate(crops.tolist()):
        planes = np.ndarray((3, height, width), np.uint8, packed, start, (1, pitch, 3))
        resized = [Image.fromarray(plane.astype(np.float32)).resize(size, chosen) for plane in planes]
        out[row] = np.clip(np.dstack([*map(np.asarray, resized)]) + 0.5, 0, 255)


class Piece(NamedTuple):
    """An image among a batch's bytes on the host, as a JPEG file or as RGB, and the crop that is wanted of it."""

    start: int
    length: int
    is_jpeg: bool
    height: int
    width: int
    top: int
    left: int
    crop_height: int
    crop_width: int


class CropFeed(Protocol):
    """Brings crops from the host into one array on a device, while the step before is still running there."""

    decodes_jpegs: bool

    def send(self, packed: np.ndarray, pieces: np.ndarray, ids: np.ndarray) -> list[int]:
        """`pieces` has a `Piece` for each of `ids`. `packed` must stay as it is until the next call has returned.

        Returns the rows whose JPEGs the device cannot decode. If there are any, the array is left as it was.
        """

    def close(self) -> None: ...


@Kernel
def open_crop_feed(out: np.ndarray, interpolation: str, decode_jpegs: bool, keep: bool) -> CropFeed | None:
    """A feed into `out`, as for `resize_crops`. With `keep`, JPEGs stay on the device once decoded, if it has room.

    A CPU has none: the loader's workers resize, on all its cores.
    """
    return None
