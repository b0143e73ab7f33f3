"""Moves boxes along the optical flow, and measures the camera's part in it."""

from collections.abc import Sequence

import numba
import numpy as np
from numpy.typing import NDArray

from tubeflow.tasks.preprocessing.optical_flow import dequantize_flow

_LATTICE = np.linspace(0.25, 0.75, 7)


def propagate_boxes(
    boxes: Sequence[NDArray], flows: Sequence[NDArray[np.uint8]], direction: int
) -> NDArray[np.float32]:
    """Move each box by the median flow of its central region, frame after frame.

    Args:
        boxes: N boxes (4,), in the flow's pixels.
        flows: T quantized flow fields (H, W, 2).
        direction: 1 to follow the flow, or -1 to go against it.

    Returns:
        (N, T + 1, 4), starting with `boxes`.
    """
    path = [np.reshape(boxes, (-1, 4))]
    for flow in flows:
        samples = _sample_flow(flow, path[-1])
        medians = np.sort(samples, 1, kind="stable")[:, len(_LATTICE) ** 2 // 2]
        path.append(path[-1] + direction * np.tile(dequantize_flow(medians), 2))
    return np.stack(path, 1, dtype=np.float32)


def measure_box_drift(boxes: Sequence[NDArray], flows: Sequence[NDArray[np.uint8]]) -> float:
    """Return the farthest that the flow moves the contents of any box, relative to its size."""
    paths = propagate_boxes(boxes, flows, 1)
    drifts = sum(measure_box_speeds(paths[:, step], flow) for step, flow in enumerate(flows))
    return float(np.max(drifts, initial=0))


def measure_box_speeds(boxes: NDArray, flow: NDArray[np.uint8]) -> NDArray[np.floating]:
    """Return the mean length of the flow in each box (N, 4), relative to the box's size."""
    lengths = np.linalg.norm(dequantize_flow(_sample_flow(flow, boxes)), axis=-1)
    return lengths.mean(1) / (np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)) + 1)


def measure_fastest_motion(flow: NDArray[np.uint8]) -> float:
    """Return the length, in pixels, that 1.5% of a quantized flow field's vectors exceed."""
    return float(np.quantile(np.linalg.norm(dequantize_flow(flow[::6, ::6]), axis=-1), 0.985))


def measure_camera_motion(flow: NDArray[np.uint8]) -> NDArray[np.floating]:
    """Return the median (2,) of a quantized flow field, in pixels a frame."""
    samples = flow[::12, ::12].reshape(-1, 2)
    return dequantize_flow(np.sort(samples, 0, kind="stable")[len(samples) // 2])


@numba.njit(cache=True, nogil=True)
def _sample_flow(flow: NDArray[np.uint8], boxes: NDArray) -> NDArray[np.uint8]:
    """Return the flow (N, 49, 2) on a lattice in the central region of each box (N, 4)."""
    height, width, _ = flow.shape
    samples = np.empty((len(boxes), len(_LATTICE) ** 2, 2), np.uint8)
    for index, (left, top, right, bottom) in enumerate(boxes):
        for row, column in np.ndindex(len(_LATTICE), len(_LATTICE)):
            y = min(max(int(top + _LATTICE[row] * (bottom - top)), 0), height - 1)
            x = min(max(int(left + _LATTICE[column] * (right - left)), 0), width - 1)
            for axis in range(2):
                samples[index, row * len(_LATTICE) + column, axis] = flow[y, x, axis]
    return samples
