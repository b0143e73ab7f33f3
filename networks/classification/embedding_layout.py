"""The entries of a stored embedding, and averages over time. Importing this does not load torch."""

import numpy as np
from numpy.typing import NDArray

#: An embedding starts with the actor detector's score and the person score, and goes on with the
#: feature extractor's output.
DETECTOR_SCORE_COUNT = 2
#: The width of the image embedding, which ends the embedding of a model with text labels.
APPEARANCE_WIDTH = 768
#: The motion descriptor starts with this many horizontal velocities, whose sign does not matter.
HORIZONTAL_VELOCITY_COUNT = 4


def average_over_time(
    rows: NDArray, times_s: NDArray[np.float64], start_s: float, stop_s: float
) -> NDArray[np.float32]:
    """Average, for each row, the rows from `start_s` to `stop_s` after it, or take the nearest."""
    first = np.searchsorted(times_s, times_s + start_s, "left").clip(max=len(rows) - 1)
    stop = np.maximum(np.searchsorted(times_s, times_s + stop_s, "right"), first + 1)
    sums = np.cumsum(np.vstack([np.zeros_like(rows[:1]), rows]), 0, np.float64)
    return ((sums[stop] - sums[first]) / (stop - first)[:, None]).astype(np.float32)
