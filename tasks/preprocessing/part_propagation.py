"""Part maps: segmented on key frames, and warped along the flow to the frames between."""

from collections.abc import Sequence
from itertools import pairwise

import numba
import numpy as np
from numpy.typing import NDArray

from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame
from tvl1 import FLOW_OFFSET, FLOW_SCALE


def propagate_parts(frames: Sequence[SampledFrame], has_last_parts: bool) -> None:
    """Set `parts` on the frames of an interval, from the nearer key frame that has a part map."""
    if all((frame.flow == FLOW_OFFSET).all() for frame in frames[:-1]):
        for frame in frames[1 : len(frames) - has_last_parts]:
            frame.parts = frames[0].parts
        return
    middle = len(frames) // 2 if has_last_parts else len(frames)
    offsets = zero_offsets = np.zeros(frames[0].flow.shape, np.int16)
    for previous, frame in pairwise(frames[:middle]):
        offsets, frame.parts = _warp_parts(previous.flow, -1, offsets, frames[0].parts)
    offsets = zero_offsets
    for frame in frames[middle:-1][::-1]:
        offsets, frame.parts = _warp_parts(frame.flow, 1, offsets, frames[-1].parts)


@numba.njit(cache=True, nogil=True)
def _warp_parts(
    flow: NDArray[np.uint8],
    direction: int,
    neighbour_offsets: NDArray[np.int16],
    key_frame_parts: NDArray[np.uint8],
) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    """Return each pixel's offset to its position in the key frame, and the part at that position.

    `neighbour_offsets` are those of the adjacent frame toward the key frame. Offsets are in
    the flow's unit, 1 / FLOW_SCALE pixels, so that sub-pixel motion accumulates.
    """
    height, width = key_frame_parts.shape
    offsets, parts = np.empty_like(neighbour_offsets), np.empty_like(key_frame_parts)
    for y in range(height):
        for x in range(width):
            u = direction * (np.int64(flow[y, x, 0]) - FLOW_OFFSET)
            v = direction * (np.int64(flow[y, x, 1]) - FLOW_OFFSET)
            row, column = _shift_index(y, v, height), _shift_index(x, u, width)
            u, v = u + neighbour_offsets[row, column, 0], v + neighbour_offsets[row, column, 1]
            offsets[y, x, 0], offsets[y, x, 1] = u, v
            parts[y, x] = key_frame_parts[_shift_index(y, v, height), _shift_index(x, u, width)]
    return offsets, parts


@numba.njit(cache=True, inline="always")
def _shift_index(index: int, offset: np.int64, length: int) -> np.uint64:
    """Return the nearest valid index. It is unsigned, which spares Numba a test for wraparound."""
    shifted_index = index + (int(offset) + FLOW_SCALE // 2) // FLOW_SCALE
    return np.uint64(min(max(shifted_index, 0), length - 1))
