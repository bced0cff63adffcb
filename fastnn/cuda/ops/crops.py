from fastnn.core.backend import Array
from fastnn.cuda.launch import THREADS, blocks_for, launch
from fastnn.ops import crops as op


@op.resize_crops.cuda
def resize_crops(packed: Array, crops: Array, interpolation: str, out: Array) -> None:
    count, height, width, _ = out.shape
    grid = blocks_for(height * width), count
    launch("crops.resize_crops", [interpolation == "bicubic"], grid, THREADS, packed, crops, out, height, width)
