from fastnn.core import arrays
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import C_TYPES, THREADS, blocks_for, launch, launch_flat
from fastnn.ops import update
from fastnn.ops.update import GradScaling, Rule, Segments

_VECTOR = 4


@update.unscale_and_clip.cuda
def unscale_and_clip(
    gradients: DeviceArray, totals: DeviceArray, control: DeviceArray, grad_scaling: GradScaling
) -> None:
    blocks = min(blocks_for(gradients.size, 4 * THREADS * _VECTOR), 8 * control.backend.runtime.multiprocessors)
    parts = arrays.empty(gradients, (blocks,))
    launch("update.sum_squares", [gradients.dtype], blocks, THREADS, gradients, parts, gradients.size)
    settings = (grad_scaling.nominal_weight, grad_scaling.clip_norm, grad_scaling.growth_interval)
    launch("update.unscale_and_clip", [gradients.dtype], 1, THREADS, parts, totals, control, blocks, *settings)


@update.apply_update.cuda
def apply_update(
    values: DeviceArray,
    half_values: DeviceArray | None,
    gradients: DeviceArray,
    states: DeviceArray,
    segments: Segments,
    settings: DeviceArray,
    control: DeviceArray,
    rule: Rule,
) -> None:
    half = values if half_values is None else half_values
    template = [values.dtype, half.dtype, f"{rule.name}<{C_TYPES[values.dtype]}>"]
    arguments = (values, half_values, gradients, states, segments.group_of_chunk, settings, control)
    extent = (values.size, settings.shape[1])
    launch_flat("update.apply_update", template, values.size // _VECTOR, *arguments, *extent, touched=[values, states])
