"""How matrices are shared out among threads, for `kernels/columns.cuh` and `kernels/rows.cuh`."""

from typing import NamedTuple

from fastnn.cuda.array import DeviceArray
from fastnn.cuda.launch import THREADS, blocks_for

SUM_BLOCKS = 4  # a multiprocessor, for kernels that leave a row of partial sums for each block
PARTIAL_ROWS = 1024  # the most that `tile_partial_sums` is good for
MAP_ROWS = 8  # the most for each thread of a pointwise pass
ROW_ITEMS = 3  # runs that a thread holds of a row, while there are threads to spare


def _power_of_two_from(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


class Columns(NamedTuple):
    grid: tuple[int, int]
    block: tuple[int, int]

    @property
    def parts(self) -> int:
        """The number of blocks down a column."""
        return self.grid[1]


def tile_columns(rows: int, runs: int, most_blocks: int, least_rows: int, threads: int = THREADS) -> Columns:
    """Tile `rows` × `runs` vectors, with `least_rows` or more for each thread."""
    across = next((lanes for lanes in (32, 16, 8) if runs % lanes == 0), min(32, _power_of_two_from(runs)))
    tiles, down = blocks_for(runs, across), threads // across
    parts = min(blocks_for(rows, down * least_rows), most_blocks // max(tiles, 1), 65535)
    return Columns((tiles, max(parts, 1)), (across, down))


def tile_partial_sums(rows: int, columns: int) -> Columns:
    """For the few rows that blocks leave. Only latency counts, so each thread gets one batch of loads."""
    down = min(_power_of_two_from(blocks_for(rows, 8)), 128)
    across = max(8, 128 // down)
    return Columns((blocks_for(columns, across), 1), (across, down))


def mapping_columns(like: DeviceArray, rows: int, runs: int, depth: int = 4) -> Columns:
    """For a pointwise pass. Threads take more rows, to pay for their coefficients, once the GPU is full."""
    filling = rows * runs // (like.backend.runtime.multiprocessors * 2048)
    return tile_columns(rows, runs, 1 << 30, min(MAP_ROWS, max(depth, filling // depth * depth)))


class Rows(NamedTuple):
    width: int  # of a vector
    lanes: int
    items: int

    def __str__(self) -> str:
        return f"Row<{self.width}, {self.lanes}, {self.items}>"

    @property
    def block(self) -> tuple[int, int]:
        return self.lanes, max(1, 128 // self.lanes)

    def blocks(self, rows: int) -> int:
        return blocks_for(rows, self.block[1])


def tile_rows(width: int, vector: int, most_lanes: int = 1024) -> Rows:
    runs = width // vector
    wanted = blocks_for(runs, ROW_ITEMS)
    lanes = min(most_lanes, _power_of_two_from(wanted) if wanted <= 32 else blocks_for(wanted, 32) * 32)
    return Rows(vector, lanes, blocks_for(runs, lanes))
