from typing import cast

from fastnn.core import arrays
from fastnn.core.random import Noise
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import launch
from fastnn.ops import augment_policy


@augment_policy.apply_policy.cuda
def apply_policy(
    pixels: DeviceArray, masks: DeviceArray | None, policy: DeviceArray, noise: Noise, first_sample: int, fill: float
) -> tuple[DeviceArray, DeviceArray | None]:
    count, height, width, channels = pixels.shape
    out, out_masks = (None if each is None else arrays.empty(each, each.shape) for each in (pixels, masks))
    arguments = pixels, masks, policy, noise.key, out, out_masks, noise.site, first_sample, noise.shape[0], len(policy)
    threads = 1024 if height * width > 4096 else 256
    launch("augment_policy.apply_policy", [channels], count, threads, *arguments, height, width, fill)
    return cast(DeviceArray, out), out_masks
