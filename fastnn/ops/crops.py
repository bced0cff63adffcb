"""Crops of many sizes, resized to one."""

import numpy as np

from fastnn.core.backend import Array, Kernel

FILTERS = ("bilinear", "bicubic")


@Kernel
def resize_crops(packed: Array, crops: Array, interpolation: str, out: Array) -> None:
    """Fill uint8 `out` (N, H, W, 3) by one of `FILTERS`, with antialiasing: as Pillow, but rounding only once.

    `packed` holds the RGB bytes of all crops. A row of int64 `crops` is one's first byte, height and width.
    """
    from PIL import Image

    size, chosen = (out.shape[2], out.shape[1]), Image.Resampling[interpolation.upper()]
    for row, (start, height, width) in enumerate(crops.tolist()):
        planes = packed[start : start + height * width * 3].reshape(height, width, 3).transpose(2, 0, 1)
        resized = [Image.fromarray(plane.astype(np.float32)).resize(size, chosen) for plane in planes]
        out[row] = np.clip(np.dstack([*map(np.asarray, resized)]) + 0.5, 0, 255)
