"""The primal-dual iteration of Zach, Pock and Bischof's TV-L1, on a linearised residual.

It minimises the total variation of the flow plus lambda |RHO + GX * U + GY * V|.
"""

import numpy as np

from tvl1.buffer_layout import GX, GY, PUX, PUY, PVX, PVY, RHO, Constants, Grid, Memory, U, V
from tvl1.kernel import ONE, ZERO, clamp, iterate_columns, jit_inline, jit_kernel
from tvl1.simd import (
    Floats,
    broadcast_value,
    load_lanes,
    mask_lanes,
    select_max,
    sqrt,
    store_lanes,
    sum_lanes,
)
from tvl1.still_tiles import is_pixel_skipped

EPSILON = np.float32(1e-9)
"""Added to squared gradients to prevent division by zero in uniform regions."""
SWEEP_DEPTH = 10
"""The number of iterations fused into one pass over the rows, for cache locality."""


@jit_inline
def apply_threshold(residual: Floats, gx: Floats, gy: Floats, limit: np.float32) -> Floats:
    """The thresholding step: return the multiple of the gradient to subtract from the flow."""
    return clamp(residual / (gx * gx + (gy * gy + EPSILON)), -limit, limit)


@jit_inline
def compute_divergence(memory: Memory, x_index: int, y_index: int, pitch: int) -> Floats:
    dx = load_lanes(memory, x_index) - load_lanes(memory, x_index - 1)
    return dx + (load_lanes(memory, y_index) - load_lanes(memory, y_index - pitch))


@jit_inline
def update_primal_row(memory: Memory, grid: Grid, y: int, constants: Constants) -> Floats:
    """Update row `y` of the flow. Returns the squared update per lane, if a tolerance is set."""
    squared_update, plane_size, theta = broadcast_value(ZERO), grid.plane_size, constants.theta
    for x in iterate_columns(grid.width):
        if is_pixel_skipped(memory, grid, y, x):
            continue
        i = grid.origin + y * grid.pitch + x
        u, v = load_lanes(memory, i + U * plane_size), load_lanes(memory, i + V * plane_size)
        gx, gy = load_lanes(memory, i + GX * plane_size), load_lanes(memory, i + GY * plane_size)
        residual = load_lanes(memory, i + RHO * plane_size) + gx * u + gy * v
        data_step = apply_threshold(residual, gx, gy, constants.data_step)
        div_u = compute_divergence(memory, i + PUX * plane_size, i + PUY * plane_size, grid.pitch)
        du = theta * div_u - data_step * gx
        div_v = compute_divergence(memory, i + PVX * plane_size, i + PVY * plane_size, grid.pitch)
        dv = theta * div_v - data_step * gy
        store_lanes(memory, i + U * plane_size, u + du)
        store_lanes(memory, i + V * plane_size, v + dv)
        if constants.squared_tolerance > ZERO:
            squared_update = squared_update + mask_lanes(grid.width - x, du * du + dv * dv)
    return squared_update


@jit_inline
def update_dual_row(memory: Memory, grid: Grid, y: int, step: np.float32, is_coupled: bool) -> None:
    """Apply a projected gradient ascent step to row `y` of the dual variables.

    With `is_coupled`, all four are projected onto one unit ball, so that u and v share their
    discontinuities. Otherwise each pair takes Chambolle's semi-implicit step.
    """
    plane_size = grid.plane_size
    next_row_offset = grid.pitch if y < grid.height - 1 else 0
    for x in iterate_columns(grid.width):
        if is_pixel_skipped(memory, grid, y, x):
            continue
        i = grid.origin + y * grid.pitch + x
        step_x = mask_lanes(grid.width - 1 - x, step)
        u, v = load_lanes(memory, i + U * plane_size), load_lanes(memory, i + V * plane_size)
        ux = step_x * (load_lanes(memory, i + U * plane_size + 1) - u)
        uy = step * (load_lanes(memory, i + U * plane_size + next_row_offset) - u)
        vx = step_x * (load_lanes(memory, i + V * plane_size + 1) - v)
        vy = step * (load_lanes(memory, i + V * plane_size + next_row_offset) - v)
        pux = load_lanes(memory, i + PUX * plane_size) + ux
        puy = load_lanes(memory, i + PUY * plane_size) + uy
        pvx = load_lanes(memory, i + PVX * plane_size) + vx
        pvy = load_lanes(memory, i + PVY * plane_size) + vy
        if is_coupled:
            squared_norm = (pux * pux + puy * puy) + (pvx * pvx + pvy * pvy)
            scale_u = scale_v = ONE / sqrt(select_max(squared_norm, ONE))
        else:
            divisor_u, divisor_v = ONE + sqrt(ux * ux + uy * uy), ONE + sqrt(vx * vx + vy * vy)
            # One division instead of two: it is the slowest operation.
            reciprocal = ONE / (divisor_u * divisor_v)
            scale_u, scale_v = reciprocal * divisor_v, reciprocal * divisor_u
        store_lanes(memory, i + PUX * plane_size, pux * scale_u)
        store_lanes(memory, i + PUY * plane_size, puy * scale_u)
        store_lanes(memory, i + PVX * plane_size, pvx * scale_v)
        store_lanes(memory, i + PVY * plane_size, pvy * scale_v)


@jit_inline
def sweep_rows(
    memory: Memory, grid: Grid, iteration_count: int, constants: Constants, is_coupled: bool
) -> Floats:
    """Run `iteration_count` iterations as a wavefront. Returns the squared update per lane.

    Each iteration lags the previous one by a row, so the rows are still in the CPU cache.
    """
    squared_update = broadcast_value(ZERO)
    for wavefront in range(grid.height + iteration_count):
        for y in range(min(wavefront, grid.height), max(wavefront - iteration_count, -1), -1):
            if y < grid.height:
                squared_update = squared_update + update_primal_row(memory, grid, y, constants)
            if y > 0:
                update_dual_row(memory, grid, y - 1, constants.dual_step_size, is_coupled)
    return squared_update


@jit_kernel
def run_iterations(
    memory: Memory, grid: Grid, iteration_count: int, constants: Constants, is_coupled: bool
) -> bool:
    """Run up to `iteration_count` iterations. Returns whether the tolerance was reached."""
    max_squared_update = constants.squared_tolerance * np.float32(grid.height * grid.width)
    depth = 1 if max_squared_update > ZERO else SWEEP_DEPTH
    for completed_count in range(0, iteration_count, depth):
        squared_update = sweep_rows(
            memory, grid, min(depth, iteration_count - completed_count), constants, is_coupled
        )
        if max_squared_update > ZERO and sum_lanes(squared_update) <= max_squared_update:
            return True
    return False
