"""Primitives for the kernels, which are written once and compiled for both CPU and GPU.

A kernel loops over `iterate_rows` and `iterate_columns`, computes with `tvl1.simd`, and ends with
`sync_threads`. These are the CPU definitions: one thread processes every row, eight columns at a
time. `tvl1.cuda_kernels` replaces them by name, to distribute pixels over a block's threads.
"""

from typing import Any

import numpy as np
from numba import njit

from tvl1.buffer_layout import Grid, Levels
from tvl1.simd import LANE_COUNT, Floats, select_max, select_min

# Kernels allocate nothing and are never called from Python: omitting reference counts and
# wrappers reduces both run time and compile time.
_JIT_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
jit_kernel: Any = njit(error_model="numpy", **_JIT_OPTIONS)
jit_inline: Any = njit(error_model="numpy", forceinline=True, **_JIT_OPTIONS)
# Numba re-optimises all callees with each caller, so inlining large functions compiles faster.
jit_ir_inline: Any = njit(inline="always")

# Python literals would promote the GPU's arithmetic to float64.
ZERO, HALF, ONE, TWO = np.array([0, 0.5, 1, 2], np.float32)


@jit_inline
def iterate_rows(count: int) -> range:
    """Return the row indices below `count` that this thread processes."""
    return range(count)


@jit_inline
def iterate_columns(count: int) -> range:
    """Return the first column of each SIMD vector below `count` that this thread processes."""
    return range(0, count, LANE_COUNT)


@jit_inline
def iterate_pixels(count: int) -> range:
    """Return this thread's individual columns below `count`, for arrays without margins."""
    return range(count)


@jit_inline
def sync_threads() -> None:
    """Wait for all threads that process this frame pair. A no-op on the CPU."""


@jit_inline
def get_grid(levels: Levels, level: int) -> Grid:
    row = levels[level]
    return Grid(row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7])


@jit_inline
def locate_row(grid: Grid, plane: int, y: int) -> int:
    """Return the buffer index of the first pixel of row `y` of `plane`."""
    return grid.origin + plane * grid.plane_size + y * grid.pitch


@jit_inline
def clamp(value: Floats, minimum: np.float32, maximum: np.float32) -> Floats:
    return select_min(select_max(value, minimum), maximum)
