"""Kernels that resample a plane: margins, resizing and warping."""

import numpy as np

from tvl1.buffer_layout import COLUMN_MARGIN, ROW_MARGIN, SCRATCH, Grid, Memory, U, V
from tvl1.kernel import (
    HALF,
    ONE,
    TWO,
    ZERO,
    clamp,
    iterate_columns,
    iterate_rows,
    jit_inline,
    jit_kernel,
    locate_row,
    sync_threads,
)
from tvl1.simd import Floats, floor, gather_taps, get_lane_columns, load_lanes, store_lanes
from tvl1.still_tiles import is_pixel_skipped

PlanePairs = tuple[tuple[int, int], ...]
"""Pairs of source and target plane indices."""


@jit_kernel
def fill_margins(memory: Memory, grid: Grid, plane: int, gain: np.float32) -> None:
    """Replicate the border pixels of `plane` into its margins, multiplied by `gain`."""
    for y in iterate_rows(grid.height):
        row = locate_row(grid, plane, y)
        for x in iterate_columns(COLUMN_MARGIN):
            store_lanes(memory, row - COLUMN_MARGIN + x, gain * memory[row])
            store_lanes(memory, row + grid.width + x, gain * memory[row + grid.width - 1])
    sync_threads()
    top, bottom = (
        locate_row(grid, plane, 0) - COLUMN_MARGIN,
        locate_row(grid, plane, grid.height - 1) - COLUMN_MARGIN,
    )
    for y in iterate_rows(ROW_MARGIN):
        offset = (y + 1) * grid.pitch
        for x in iterate_columns(grid.pitch):
            store_lanes(memory, top - offset + x, gain * load_lanes(memory, top + x))
            store_lanes(memory, bottom + offset + x, gain * load_lanes(memory, bottom + x))
    sync_threads()


@jit_kernel
def resize_vertically(
    memory: Memory, source: Grid, target: Grid, stride: np.float32, gain: np.float32
) -> None:
    """Resize the first plane of `source` vertically into that of `target`, times `gain`."""
    for y in iterate_rows(target.height):
        position = min(
            max((np.float32(y) + HALF) * stride - HALF, ZERO), np.float32(source.height - 1)
        )
        upper_row = source.origin + int(position) * source.pitch
        fraction = position - np.float32(int(position))
        for x in iterate_columns(target.width):
            a, b = (
                load_lanes(memory, upper_row + x),
                load_lanes(memory, upper_row + source.pitch + x),
            )
            store_lanes(
                memory, target.origin + y * target.pitch + x, gain * (a + fraction * (b - a))
            )
    sync_threads()


@jit_kernel
def resize_horizontally(memory: Memory, source: Grid, target: Grid, stride: np.float32) -> None:
    """Resize the first plane of `source` horizontally into that of `target`."""
    for y in iterate_rows(target.height):
        for x in iterate_columns(target.width):
            position = clamp(
                (get_lane_columns(x) + HALF) * stride - HALF, ZERO, np.float32(source.width - 1)
            )
            left = floor(position)
            a, b, _, _ = gather_taps(memory, source.origin + y * source.pitch, 0, ZERO, left)
            store_lanes(
                memory, target.origin + y * target.pitch + x, a + (position - left) * (b - a)
            )
    sync_threads()


@jit_inline
def create_plane_view(grid: Grid, plane: int, height: int) -> Grid:
    """Return a grid whose first plane is the top `height` rows of `plane`."""
    return Grid(
        height, grid.width, locate_row(grid, plane, 0), grid.pitch, grid.plane_size, 0, 0, 0
    )


@jit_kernel
def downsample_plane(
    memory: Memory, fine: Grid, coarse: Grid, plane: int, inverse_scale: np.float32
) -> None:
    """Resize `plane` bilinearly to the next coarser level."""
    intermediate = create_plane_view(fine, SCRATCH, coarse.height)
    resize_vertically(
        memory, create_plane_view(fine, plane, fine.height), intermediate, inverse_scale, ONE
    )
    resize_horizontally(
        memory, intermediate, create_plane_view(coarse, plane, coarse.height), inverse_scale
    )


@jit_kernel
def upsample_plane(memory: Memory, coarse: Grid, fine: Grid, plane: int, gain: np.float32) -> None:
    """Resize `plane` bilinearly to the next finer level, and multiply it by `gain`."""
    intermediate = create_plane_view(fine, SCRATCH, coarse.height)
    stride_x = np.float32(coarse.width) / np.float32(fine.width)
    stride_y = np.float32(coarse.height) / np.float32(fine.height)
    resize_horizontally(
        memory, create_plane_view(coarse, plane, coarse.height), intermediate, stride_x
    )
    resize_vertically(
        memory, intermediate, create_plane_view(fine, plane, fine.height), stride_y, gain
    )


@jit_inline
def compute_cubic_weights(t: Floats, a: np.float32) -> tuple[Floats, ...]:
    """Return Keys' cubic weights for the samples at -1, 0, 1 and 2. A lower `a` sharpens."""
    complement = ONE - t
    outer_sum = a * t * complement
    left_weight = ((a + TWO) * t - (a + TWO + ONE)) * t * t + ONE
    return outer_sum * complement, left_weight, ONE - outer_sum - left_weight, outer_sum * t


@jit_inline
def compute_dot_product(a: tuple[Floats, ...], b: tuple[Floats, ...]) -> Floats:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@jit_kernel
def warp_planes(memory: Memory, grid: Grid, plane_pairs: PlanePairs, sharpness: np.float32) -> None:
    """Sample planes bicubically at (x + u, y + v). Samples outside the image read the margins."""
    pitch = grid.pitch
    for y in iterate_rows(grid.height):
        for x in iterate_columns(grid.width):
            if is_pixel_skipped(memory, grid, y, x):  # Adjacent tiles differentiate these values.
                for index in range(len(plane_pairs)):
                    source, target = plane_pairs[index]
                    values = load_lanes(memory, locate_row(grid, source, y) + x)
                    store_lanes(memory, locate_row(grid, target, y) + x, values)
                continue
            sample_x = get_lane_columns(x) + load_lanes(memory, locate_row(grid, U, y) + x)
            sample_y = np.float32(y) + load_lanes(memory, locate_row(grid, V, y) + x)
            sample_x = clamp(sample_x, -TWO, np.float32(grid.width + 1))
            sample_y = clamp(sample_y, -TWO, np.float32(grid.height + 1))
            left, top = floor(sample_x), floor(sample_y)
            weights_x = compute_cubic_weights(sample_x - left, sharpness)
            weights_y = compute_cubic_weights(sample_y - top, sharpness)
            for index in range(len(plane_pairs)):  # The GPU compiler cannot iterate nested tuples.
                source, target = plane_pairs[index]
                corner = locate_row(grid, source, -1) - 1
                row_values = (
                    compute_dot_product(weights_x, gather_taps(memory, corner, pitch, top, left)),
                    compute_dot_product(
                        weights_x, gather_taps(memory, corner + pitch, pitch, top, left)
                    ),
                    compute_dot_product(
                        weights_x, gather_taps(memory, corner + 2 * pitch, pitch, top, left)
                    ),
                    compute_dot_product(
                        weights_x, gather_taps(memory, corner + 3 * pitch, pitch, top, left)
                    ),
                )
                store_lanes(
                    memory,
                    locate_row(grid, target, y) + x,
                    compute_dot_product(weights_y, row_values),
                )
    sync_threads()
