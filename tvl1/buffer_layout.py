"""Layout of the flat float32 buffer that holds the solver's state for one frame pair.

Each pyramid level stores the same planes consecutively. Planes have margins on all sides, so
stencils, warps and SIMD lanes past the end of a row need no bounds checks.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvl1.options import Options

# Plane indices: the two frames; the flow; its dual variables; the linearised residual,
# RHO + GX * U + GY * V; a temporary plane; the second frame's gradient (method opencv only).
# They are NumPy integers, because Numba specializes a kernel for each Python literal argument.
_PLANES = np.arange(14)
FIRST_FRAME, SECOND_FRAME, U, V, PUX, PUY, PVX, PVY, GX, GY, RHO, SCRATCH, DX, DY = _PLANES
STILL_TILES = DX
"""The flags of `tvl1.still_tiles`. Only the method coupled has them, and it has no DX."""

COLUMN_MARGIN = 8
"""Padding columns on each side of a plane. Row offsets are multiples of it, for aligned loads."""
ROW_MARGIN = 4
"""Padding rows above and below a plane: a bicubic sample two pixels outside reads two more."""
MIN_LEVEL_SIZE = 16
MAX_FRAME_SIZE = 8192
SKIPPING_LEVEL_COUNT = 2
"""The number of finest levels that may skip still tiles. The coarsest never does."""

Memory = NDArray[np.float32]
Levels = NDArray[np.int64]


class Grid(NamedTuple):
    """A pyramid level. Pixel (y, x) of plane p is at `origin + p * plane_size + y * pitch + x`."""

    height: int
    width: int
    origin: int
    pitch: int
    plane_size: int
    warps: int
    iterations: int
    skips_still_tiles: int


class Constants(NamedTuple):
    """The options, converted to the kernels' float32 coefficients."""

    data_step: np.float32
    theta: np.float32
    dual_step_size: np.float32
    squared_tolerance: np.float32
    inverse_scale: np.float32
    still_threshold: np.float32


class BufferLayout(NamedTuple):
    """The kernels' parameters for one frame size."""

    levels: Levels
    """One `Grid` per row, from finest to coarsest."""
    constants: Constants
    buffer_length: int
    """The number of floats. The buffer must be zeroed once, and can then be reused."""


def compute_layout(height: int, width: int, options: Options) -> BufferLayout:
    """Compute the pyramid's layout for frames of `height` by `width` pixels."""
    shapes = [(height, width)]
    while len(shapes) < options.scales:
        height, width = round(height * options.scale_step), round(width * options.scale_step)
        if min(height, width) < MIN_LEVEL_SIZE:
            break
        shapes.append((height, width))

    last_coupled_plane = STILL_TILES if options.still_threshold else SCRATCH
    plane_count = int(DY if options.method == "opencv" else last_coupled_plane) + 1
    skipping_count = min(SKIPPING_LEVEL_COUNT, len(shapes) - 1) if options.still_threshold else 0
    grids, buffer_length = [], 0
    for level, (height, width) in enumerate(shapes):
        pitch = width + -width % COLUMN_MARGIN + 2 * COLUMN_MARGIN
        plane_size = pitch * (height + 2 * ROW_MARGIN)
        origin = buffer_length + ROW_MARGIN * pitch + COLUMN_MARGIN
        warps, iterations = (
            counts[level if level < min(len(counts), len(shapes) - 1) else -1]
            for counts in (options.warps, options.iterations)
        )
        skips_tiles = level < skipping_count and warps > 0
        grids.append(Grid(height, width, origin, pitch, plane_size, warps, iterations, skips_tiles))
        buffer_length += plane_count * plane_size

    constants = Constants(
        data_step=np.float32(options.data_weight * options.theta),
        theta=np.float32(options.theta),
        dual_step_size=np.float32(options.tau / options.theta),
        squared_tolerance=np.float32(options.tolerance**2),
        inverse_scale=np.float32(1 / options.scale_step),
        still_threshold=np.float32(options.still_threshold),
    )
    return BufferLayout(np.array(grids, np.int64), constants, buffer_length)
