"""The colours of a person's clothes, by which tracks tell neighbours apart."""

import numba
import numpy as np
from numpy.typing import NDArray

_BAND_COUNT = 4
_BIN_COUNT = 6
_ROW_COUNT, _COLUMN_COUNT = 56, 12
# Spreads dark colours over more bins.
_GAMMA = 0.7


@numba.njit(cache=True, nogil=True)
def compute_colour_histogram(image: NDArray[np.uint8], box: NDArray) -> NDArray[np.float32]:
    """Describe the central half of a box by an RGB histogram for each horizontal band.

    Returns:
        A unit vector. The dot product of two is the mean Bhattacharyya coefficient of the bands.
    """
    height, width, _ = image.shape
    counts = np.zeros((_BAND_COUNT, _BIN_COUNT + 1, _BIN_COUNT + 1, _BIN_COUNT + 1), np.float32)
    bins, weights = np.empty(3, np.int64), np.empty((3, 2), np.float32)
    for row in range(_ROW_COUNT):
        y = box[1] + (box[3] - box[1]) * (1 / 16 + 7 / 8 * (row + 0.5) / _ROW_COUNT)
        band = counts[row * _BAND_COUNT // _ROW_COUNT]
        for column in range(_COLUMN_COUNT):
            x = box[0] + (box[2] - box[0]) * (1 / 4 + 1 / 2 * (column + 0.5) / _COLUMN_COUNT)
            pixel = image[min(max(int(y), 0), height - 1), min(max(int(x), 0), width - 1)]
            for channel in range(3):
                position = (pixel[channel] / 255) ** _GAMMA * (_BIN_COUNT - 1)
                bins[channel] = int(position)
                fraction = position - bins[channel]
                weights[channel, 0], weights[channel, 1] = (1 - fraction) ** 2, fraction**2
            for red, green, blue in np.ndindex(2, 2, 2):
                weight = weights[0, red] * weights[1, green] * weights[2, blue]
                band[bins[0] + red, bins[1] + green, bins[2] + blue] += weight
    for band in counts:
        band /= band.sum() * _BAND_COUNT
    return np.sqrt(counts[:, :-1, :-1, :-1]).ravel()


def mix_colour_bands(histograms: NDArray[np.float32]) -> NDArray[np.float32]:
    """Merge the bands of histograms (N, D), so that they do not depend on the body's direction."""
    return np.sqrt(np.square(histograms).reshape(len(histograms), _BAND_COUNT, -1).sum(1))
