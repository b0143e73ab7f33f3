import cv2
import numpy as np
import pytest
from numba import njit
from scipy import ndimage

import tvl1
from tvl1 import buffer_layout, median, sampling
from tvl1.buffer_layout import FIRST_FRAME, SECOND_FRAME, U, V


@pytest.fixture
def level():
    """A buffer, its finest grid, and a view of the grid's first four planes, filled with noise."""
    layout = buffer_layout.compute_layout(21, 27, tvl1.Options())
    grid, memory = (
        buffer_layout.Grid(*layout.levels[0].tolist()),
        np.zeros(layout.buffer_length, np.float32),
    )
    strides = 4 * grid.plane_size, 4 * grid.pitch, 4
    planes = np.ndarray((4, 21, 27), np.float32, memory, 4 * grid.origin, strides)
    planes[:] = np.random.default_rng(0).normal(scale=8, size=planes.shape)
    return memory, grid, planes


def test_exact_median_matches_scipy(level):
    memory, grid, planes = level
    expected = ndimage.median_filter(planes[U], 5, mode="nearest")
    njit(lambda memory, grid: median.apply_exact_median(memory, grid, U))(memory, grid)
    assert np.array_equal(planes[U], expected)


def test_separable_median_equals_median_of_row_medians(level):
    memory, grid, planes = level
    row_medians = ndimage.median_filter(planes[U], (1, 5), mode="nearest")
    njit(lambda memory, grid: median.apply_separable_median(memory, grid, U))(memory, grid)
    assert np.array_equal(planes[U], ndimage.median_filter(row_medians, (5, 1), mode="nearest"))


def test_warp_is_bicubic_and_tolerates_non_finite_flow(level):
    memory, grid, planes = level
    y, x = np.indices((21, 27), np.float32)
    expected = cv2.remap(planes[SECOND_FRAME].copy(), x + planes[U], y + planes[V], cv2.INTER_CUBIC)
    planes[U, 0, :4] = planes[V, 0, :4] = np.nan, np.inf, -np.inf, 1e30
    expected[0, :4] = 0
    plane_pairs, sharpness = ((SECOND_FRAME, FIRST_FRAME),), np.float32(-0.75)
    njit(lambda memory, grid: sampling.warp_planes(memory, grid, plane_pairs, sharpness))(
        memory, grid
    )
    assert np.allclose(planes[FIRST_FRAME], expected, atol=1e-3)
