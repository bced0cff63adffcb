import ctypes
import math

from fastnn.core import arrays, dtypes
from fastnn.core.random import Noise
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import THREADS, blocks_for, launch
from fastnn.ops import augment

_ENOUGH_BLOCKS = 2048  # beyond what fills a GPU, a thread takes more pixels, and so draws less often

_INTEGERS = (
    "steps row_length first_sample whole_batch classes quantiles stored_height stored_width height width "
    "box_top box_left box_height box_width padding reflects flips flips_vertically resamples recolours mixes"
)
_FLOATS = (
    "grey crop_low crop_high crop_log_ratio jitter hue "
    "erase erase_low erase_high erase_log_ratio cutmix_share mix_probability"
)


class Rendering(ctypes.Structure):
    _fields_ = (
        ("site", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in _INTEGERS.split()),
        *((name, ctypes.c_float) for name in _FLOATS.split()),
    )


@augment.render_batch.cuda
def render_batch(
    images: DeviceArray,
    targets: DeviceArray | None,
    ids: DeviceArray,
    noise: Noise,
    first_sample: int,
    affine: DeviceArray,
    quantiles: DeviceArray | None,
    how: augment.Rendering,
) -> tuple[DeviceArray, DeviceArray | None]:
    count, channels = ids.shape[1] - how.mixes, images.shape[3]
    out = arrays.empty(images, (count, *how.size, channels), dtypes.float32)
    labels, rows, masks = (targets if targets is not None and targets.ndim == axes else None for axes in (1, 2, 3))
    classes = how.classes if rows is None else rows.shape[1]
    out_labels = out_rows = None
    if masks is not None:
        out_labels = arrays.empty(images, (count, *how.size), dtypes.int64)
    elif rows is not None or how.mixes:
        out_rows = arrays.empty(images, (count, classes), dtypes.float32)
    elif labels is not None:
        out_labels = arrays.empty(images, (count,), dtypes.int64)
    rendering = Rendering(
        noise.site,
        *(*ids.shape, first_sample, noise.shape[0], classes, augment.QUANTILES),
        *(*images.shape[1:3], *how.size, *how.box),
        *(how.crop_padding, how.padding_mode == "reflect", how.flip, how.vertical_flip),
        *(how.resamples, how.recolours, how.mixes),
        *(how.grey, *(how.resized_crop or (0, 0)), math.log(augment.CROP_RATIO), how.color_jitter, how.hue),
        *(how.erase, *how.erase_area, math.log(augment.ERASE_RATIO), how.cutmix_share, how.mix_probability),
    )
    grid = count, min(blocks_for(math.prod(how.size)), blocks_for(_ENOUGH_BLOCKS, count))
    arguments = images, labels, rows, masks, ids, noise.key, affine, quantiles, out, out_labels, out_rows, rendering
    template = images.dtype, channels, dtypes.int64 if masks is None else masks.dtype
    launch("augment.render_batch", template, grid, THREADS, *arguments)
    return out, out_labels if out_rows is None else out_rows
