"""Coarse-to-fine flow estimation for one frame pair, by either method."""

import numpy as np
from numpy.typing import NDArray

from tvl1.buffer_layout import (
    DX,
    DY,
    FIRST_FRAME,
    GX,
    GY,
    PUX,
    PVY,
    RHO,
    SCRATCH,
    SECOND_FRAME,
    Constants,
    Grid,
    Levels,
    Memory,
    U,
    V,
)
from tvl1.iteration import run_iterations
from tvl1.kernel import (
    HALF,
    ONE,
    ZERO,
    clamp,
    get_grid,
    iterate_columns,
    iterate_pixels,
    iterate_rows,
    jit_inline,
    jit_ir_inline,
    jit_kernel,
    locate_row,
    sync_threads,
)
from tvl1.median import apply_exact_median, apply_separable_median
from tvl1.sampling import downsample_plane, fill_margins, upsample_plane, warp_planes
from tvl1.simd import (
    Floats,
    floor,
    get_lane_columns,
    load_lanes,
    mask_lanes,
    select_min,
    store_lanes,
)
from tvl1.still_tiles import is_pixel_skipped, mark_still_tiles

FramePair = NDArray[np.uint8]
Flow = NDArray[np.float32]

SHARPNESS, OPENCV_SHARPNESS = np.float32(-0.6), np.float32(-0.75)
OPENCV_MEDIAN_INTERVAL = 30
INNER_WEIGHT, OUTER_WEIGHT = np.float32(8 / 12), np.float32(1 / 12)
"""Weights of the five-point derivative."""


@jit_kernel
def build_pyramids(
    memory: Memory, levels: Levels, inverse_scale: np.float32, pair: FramePair
) -> None:
    finest = get_grid(levels, 0)
    for plane in range(FIRST_FRAME, SECOND_FRAME + 1):
        for y in iterate_rows(finest.height):
            source, target = pair[plane, y], memory[locate_row(finest, plane, y) :]
            for x in iterate_pixels(finest.width):
                target[x] = np.float32(source[x])
        sync_threads()
        for level in range(1, len(levels)):
            downsample_plane(
                memory, get_grid(levels, level - 1), get_grid(levels, level), plane, inverse_scale
            )


@jit_kernel
def initialize_level(
    memory: Memory, levels: Levels, level: int, inverse_scale: np.float32, warm_start: bool
) -> None:
    """Upsample the coarser level's flow and, with `warm_start`, its dual variables; else zero."""
    grid = get_grid(levels, level)
    for plane in range(U, PVY + 1 if grid.warps else PUX):
        if level + 1 < len(levels) and (plane < PUX or warm_start):
            gain = inverse_scale if plane < PUX else ONE
            upsample_plane(memory, get_grid(levels, level + 1), grid, plane, gain)
        else:
            for y in iterate_rows(grid.height):
                for x in iterate_columns(grid.width):
                    store_lanes(memory, locate_row(grid, plane, y) + x, ZERO)
            sync_threads()


@jit_kernel
def write_flow(memory: Memory, grid: Grid, output: Flow) -> None:
    """Interleave u and v into `output` (H, 2W)."""
    for y in iterate_rows(grid.height):
        u, v, target = memory[locate_row(grid, U, y) :], memory[locate_row(grid, V, y) :], output[y]
        for x in iterate_pixels(grid.width):
            target[2 * x], target[2 * x + 1] = u[x], v[x]


@jit_inline
def compute_derivative(memory: Memory, index: int, stride: int) -> Floats:
    inner = load_lanes(memory, index + stride) - load_lanes(memory, index - stride)
    return INNER_WEIGHT * inner - OUTER_WEIGHT * (
        load_lanes(memory, index + 2 * stride) - load_lanes(memory, index - 2 * stride)
    )


@jit_inline
def store_residual(memory: Memory, i: int, plane_size: int, gx: Floats, gy: Floats) -> None:
    """Store the constant term of the residual, warped second frame (SCRATCH) minus first frame."""
    warped_intensity = load_lanes(memory, i + SCRATCH * plane_size)
    difference = warped_intensity - load_lanes(memory, i + FIRST_FRAME * plane_size)
    u, v = load_lanes(memory, i + U * plane_size), load_lanes(memory, i + V * plane_size)
    store_lanes(memory, i + RHO * plane_size, difference - gx * u - gy * v)


@jit_kernel
def linearise_coupled(memory: Memory, grid: Grid) -> None:
    """Linearise with the mean gradient of both frames, or zero where the flow exits the image."""
    warp_planes(memory, grid, ((SECOND_FRAME, SCRATCH),), SHARPNESS)
    fill_margins(memory, grid, SCRATCH, ONE)
    plane_size, pitch = grid.plane_size, grid.pitch
    for y in iterate_rows(grid.height):
        for x in iterate_columns(grid.width):
            if is_pixel_skipped(memory, grid, y, x):
                continue
            i = grid.origin + y * pitch + x
            sample_x = get_lane_columns(x) + HALF + load_lanes(memory, i + U * plane_size)
            sample_y = np.float32(y) + HALF + load_lanes(memory, i + V * plane_size)
            edge_distance = select_min(
                np.float32(grid.width) - sample_x, np.float32(grid.height) - sample_y
            )
            weight = HALF * clamp(
                floor(select_min(select_min(sample_x, sample_y), edge_distance)) + ONE, ZERO, ONE
            )
            first_index, second_index = i + FIRST_FRAME * plane_size, i + SCRATCH * plane_size
            gx = weight * (
                compute_derivative(memory, first_index, 1)
                + compute_derivative(memory, second_index, 1)
            )
            gy = weight * (
                compute_derivative(memory, first_index, pitch)
                + compute_derivative(memory, second_index, pitch)
            )
            store_lanes(memory, i + GX * plane_size, gx)
            store_lanes(memory, i + GY * plane_size, gy)
            store_residual(memory, i, plane_size, gx, gy)
    sync_threads()


@jit_ir_inline
def solve_coupled(
    memory: Memory, levels: Levels, constants: Constants, pair: FramePair, output: Flow
) -> None:
    """Warm-start each level from the coarser level's state, so that few iterations suffice."""
    build_pyramids(memory, levels, constants.inverse_scale, pair)
    for level in range(len(levels) - 1, -1, -1):
        grid = get_grid(levels, level)
        initialize_level(memory, levels, level, constants.inverse_scale, True)
        fill_margins(memory, grid, FIRST_FRAME, ONE)
        fill_margins(memory, grid, SECOND_FRAME, ONE)
        if grid.skips_still_tiles != 0:
            mark_still_tiles(memory, grid, constants.still_threshold)
        for _ in range(grid.warps):
            linearise_coupled(memory, grid)
            run_iterations(memory, grid, grid.iterations, constants, True)
            for plane in range(U, V + 1):
                apply_separable_median(memory, grid, plane)
    write_flow(memory, get_grid(levels, 0), output)


@jit_kernel
def differentiate_second_frame(memory: Memory, grid: Grid) -> None:
    """Compute the second frame's centred differences, then zero its margins as OpenCV does."""
    fill_margins(memory, grid, SECOND_FRAME, ONE)
    for y in iterate_rows(grid.height):
        for x in iterate_columns(grid.width):
            i, weight = locate_row(grid, SECOND_FRAME, y) + x, mask_lanes(grid.width - x, HALF)
            dx = load_lanes(memory, i + 1) - load_lanes(memory, i - 1)
            dy = load_lanes(memory, i + grid.pitch) - load_lanes(memory, i - grid.pitch)
            store_lanes(memory, locate_row(grid, DX, y) + x, weight * dx)
            store_lanes(memory, locate_row(grid, DY, y) + x, weight * dy)
    sync_threads()
    fill_margins(memory, grid, SECOND_FRAME, ZERO)


@jit_kernel
def linearise_opencv(memory: Memory, grid: Grid) -> None:
    warp_planes(memory, grid, ((SECOND_FRAME, SCRATCH), (DX, GX), (DY, GY)), OPENCV_SHARPNESS)
    for y in iterate_rows(grid.height):
        for x in iterate_columns(grid.width):
            i = grid.origin + y * grid.pitch + x
            gx = load_lanes(memory, i + GX * grid.plane_size)
            gy = load_lanes(memory, i + GY * grid.plane_size)
            store_residual(memory, i, grid.plane_size, gx, gy)
    sync_threads()


@jit_ir_inline
def solve_opencv(
    memory: Memory, levels: Levels, constants: Constants, pair: FramePair, output: Flow
) -> None:
    """Run the steps of OpenCV's CPU DualTVL1, in the same order."""
    build_pyramids(memory, levels, constants.inverse_scale, pair)
    for level in range(len(levels) - 1, -1, -1):
        grid = get_grid(levels, level)
        initialize_level(memory, levels, level, constants.inverse_scale, False)
        differentiate_second_frame(memory, grid)
        for _ in range(grid.warps):
            linearise_opencv(memory, grid)
            for completed_count in range(0, grid.iterations, OPENCV_MEDIAN_INTERVAL):
                for plane in range(U, V + 1):
                    apply_exact_median(memory, grid, plane)
                iteration_count = min(OPENCV_MEDIAN_INTERVAL, grid.iterations - completed_count)
                if run_iterations(memory, grid, iteration_count, constants, False):
                    break
    write_flow(memory, get_grid(levels, 0), output)
