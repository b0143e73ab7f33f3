"""5x5 median filters with replicated borders."""

import numpy as np

from tvl1.buffer_layout import SCRATCH, Grid, Memory
from tvl1.kernel import (
    ONE,
    iterate_columns,
    iterate_rows,
    jit_inline,
    jit_ir_inline,
    jit_kernel,
    locate_row,
    sync_threads,
)
from tvl1.sampling import fill_margins
from tvl1.simd import Floats, load_lanes, select_max, select_min, store_lanes


@jit_inline
def load_five_values(memory: Memory, centre: int, stride: int) -> tuple[Floats, ...]:
    return (
        load_lanes(memory, centre - 2 * stride),
        load_lanes(memory, centre - stride),
        load_lanes(memory, centre),
        load_lanes(memory, centre + stride),
        load_lanes(memory, centre + 2 * stride),
    )


@jit_inline
def select_median_of_three(a: Floats, b: Floats, c: Floats) -> Floats:
    return select_max(select_min(a, b), select_min(select_max(a, b), c))


@jit_inline
def select_median_of_five(values: tuple[Floats, ...]) -> Floats:
    a, b, c, d, e = values
    return select_median_of_three(
        select_max(select_min(a, b), select_min(c, d)),
        select_min(select_max(a, b), select_max(c, d)),
        e,
    )


@jit_inline
def sort_five_values(values: tuple[Floats, ...]) -> tuple[Floats, ...]:
    a, b, c, d, e = values
    a, b, d, e = select_min(a, b), select_max(a, b), select_min(d, e), select_max(d, e)
    c, e = select_min(c, e), select_max(c, e)
    c, d, b, e = select_min(c, d), select_max(c, d), select_min(b, e), select_max(b, e)
    a, d = select_min(a, d), select_max(a, d)
    a, c, b, d = select_min(a, c), select_max(a, c), select_min(b, d), select_max(b, d)
    return a, select_min(b, c), select_max(b, c), d, e


@jit_inline
def select_median_of_25(sorted_columns: tuple[tuple[Floats, ...], ...]) -> Floats:
    """Return the median of five sorted sequences of five values.

    After the 5x5 matrix is sorted along both axes, the median is on one of three anti-diagonals.
    """
    p, q, r, s, t = sorted_columns
    a = sort_five_values((p[0], q[0], r[0], s[0], t[0]))
    b = sort_five_values((p[1], q[1], r[1], s[1], t[1]))
    c = sort_five_values((p[2], q[2], r[2], s[2], t[2]))
    d = sort_five_values((p[3], q[3], r[3], s[3], t[3]))
    e = sort_five_values((p[4], q[4], r[4], s[4], t[4]))
    return select_median_of_three(
        select_max(select_max(a[3], b[2]), select_max(c[1], d[0])),
        select_median_of_five((a[4], b[3], c[2], d[1], e[0])),
        select_min(select_min(b[4], c[3]), select_min(d[2], e[1])),
    )


@jit_kernel
def apply_1d_median(memory: Memory, grid: Grid, source: int, target: int, stride: int) -> None:
    fill_margins(memory, grid, source, ONE)
    for y in iterate_rows(grid.height):
        for x in iterate_columns(grid.width):
            values = load_five_values(memory, locate_row(grid, source, y) + x, stride)
            store_lanes(memory, locate_row(grid, target, y) + x, select_median_of_five(values))
    sync_threads()


@jit_ir_inline
def apply_separable_median(memory: Memory, grid: Grid, plane: int) -> None:
    """Approximate the 5x5 median by the median of row medians, at a ninth of the cost."""
    apply_1d_median(memory, grid, plane, SCRATCH, np.int64(1))
    apply_1d_median(memory, grid, SCRATCH, plane, grid.pitch)


@jit_kernel
def apply_exact_median(memory: Memory, grid: Grid, plane: int) -> None:
    """Replace each value of `plane` with the median of its 5x5 neighbourhood."""
    for y in iterate_rows(grid.height):
        for x in iterate_columns(grid.width):
            store_lanes(
                memory,
                locate_row(grid, SCRATCH, y) + x,
                load_lanes(memory, locate_row(grid, plane, y) + x),
            )
    sync_threads()
    fill_margins(memory, grid, SCRATCH, ONE)
    for y in iterate_rows(grid.height):
        for x in iterate_columns(grid.width):
            centre = locate_row(grid, SCRATCH, y) + x
            sorted_columns = (
                sort_five_values(load_five_values(memory, centre - 2, grid.pitch)),
                sort_five_values(load_five_values(memory, centre - 1, grid.pitch)),
                sort_five_values(load_five_values(memory, centre, grid.pitch)),
                sort_five_values(load_five_values(memory, centre + 1, grid.pitch)),
                sort_five_values(load_five_values(memory, centre + 2, grid.pitch)),
            )
            store_lanes(memory, locate_row(grid, plane, y) + x, select_median_of_25(sorted_columns))
    sync_threads()
