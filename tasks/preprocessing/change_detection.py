"""Whether anything has moved between two images, regardless of noise and of the exposure."""

import numba
import numpy as np
from numpy.typing import NDArray

_BLOCK_SIDE = 4


@numba.njit(cache=True, nogil=True)
def reduce_image(rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the mean colour of each 4x4 block of an image (H, W, 3), which suppresses noise."""
    height, width, _ = rgb.shape
    row_count, column_count = -(-height // _BLOCK_SIDE), -(-width // _BLOCK_SIDE)
    sums = np.zeros((row_count, column_count * _BLOCK_SIDE * 3), np.uint16)
    for y in range(height):
        row_sums, values = sums[y // _BLOCK_SIDE], rgb[y].ravel()
        for index in range(width * 3):
            row_sums[index] += values[index]
    columns = sums.reshape(row_count, column_count, _BLOCK_SIDE, 3)
    blocks = np.empty((row_count, column_count, 3), np.float32)
    for row, column, channel in np.ndindex(row_count, column_count, 3):
        total = 0
        for x in range(_BLOCK_SIDE):
            total += columns[row, column, x, channel]
        blocks[row, column, channel] = total / _BLOCK_SIDE**2
    return blocks


def measure_change(before: NDArray[np.float32], after: NDArray[np.float32]) -> float:
    """Return the largest change of a block of `reduce_image`, in grey levels.

    A gain and an offset of up to a few percent are fitted first, as they are the light's doing.
    """
    mean_before, mean_after = before.mean(), after.mean()
    centred_before, centred_after = (before - mean_before).ravel(), (after - mean_after).ravel()
    gain = (centred_before @ centred_after + 1) / (centred_before @ centred_before + 1)
    residuals = centred_after - np.clip(gain, 0.9, 1.1) * centred_before
    return float(max(np.abs(residuals).max(), abs(mean_after - mean_before) / 4))
