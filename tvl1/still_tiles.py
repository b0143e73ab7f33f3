"""Detection of still tiles, in which the solver keeps the coarser level's flow.

The plane STILL_TILES holds one flag per tile, at (tile row, tile column).
"""

import numpy as np

from tvl1.buffer_layout import FIRST_FRAME, SECOND_FRAME, STILL_TILES, Grid, Memory, U, V
from tvl1.kernel import (
    ONE,
    ZERO,
    iterate_pixels,
    iterate_rows,
    jit_inline,
    jit_kernel,
    locate_row,
    sync_threads,
)

TILE_HEIGHT_BITS, TILE_WIDTH_BITS = 4, 5
"""A tile has 16 rows of 32 pixels: a whole number of SIMD vectors, and one GPU warp."""
MAX_SQUARED_FLOW = np.float32(0.15**2)
"""The maximum squared length of the upsampled flow in a still tile, in the level's pixels."""


@jit_inline
def is_pixel_skipped(memory: Memory, grid: Grid, y: int, x: int) -> bool:
    if grid.skips_still_tiles == 0:
        return False
    row = locate_row(grid, STILL_TILES, y >> TILE_HEIGHT_BITS)
    return memory[row + (x >> TILE_WIDTH_BITS)] > ZERO


@jit_inline
def is_tile_still(memory: Memory, grid: Grid, top: int, left: int, threshold: np.float32) -> bool:
    """Return whether the flow is small and the RMS frame difference is at most `threshold`."""
    bottom = min(top + (1 << TILE_HEIGHT_BITS), grid.height)
    right = min(left + (1 << TILE_WIDTH_BITS), grid.width)
    squared_difference, plane_size = ZERO, grid.plane_size
    for y in range(top, bottom):
        row = grid.origin + y * grid.pitch
        for i in range(row + left, row + right):
            u, v = memory[i + U * plane_size], memory[i + V * plane_size]
            if u * u + v * v > MAX_SQUARED_FLOW:
                return False
            difference = (
                memory[i + SECOND_FRAME * plane_size] - memory[i + FIRST_FRAME * plane_size]
            )
            squared_difference += difference * difference
    return squared_difference <= threshold * threshold * np.float32((bottom - top) * (right - left))


@jit_kernel
def mark_still_tiles(memory: Memory, grid: Grid, threshold: np.float32) -> None:
    for tile_row in iterate_rows(((grid.height - 1) >> TILE_HEIGHT_BITS) + 1):
        for tile_column in iterate_pixels(((grid.width - 1) >> TILE_WIDTH_BITS) + 1):
            top, left = tile_row << TILE_HEIGHT_BITS, tile_column << TILE_WIDTH_BITS
            is_still = is_tile_still(memory, grid, top, left, threshold)
            memory[locate_row(grid, STILL_TILES, tile_row) + tile_column] = (
                ONE if is_still else ZERO
            )
    sync_threads()
