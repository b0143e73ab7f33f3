"""How a person moves during one window, in body lengths a second, without the camera's motion."""

import numpy as np
from numpy.typing import NDArray

import ojla
from tubeflow.tasks.inference.pose_descriptor import compute_pose_descriptor
from tubeflow.tasks.inference.windows import TrackWindow, Window
from tubeflow.tasks.preprocessing.optical_flow import dequantize_flow

_BAND_COUNT = 3
# The body's samples as fractions of its box: three horizontal bands of 4 rows and 8 columns.
_BODY_X, _BODY_Y = np.meshgrid((np.arange(8) + 0.5) / 8, (np.arange(4 * _BAND_COUNT) + 0.5) / 12)
_IS_CENTRAL = abs(_BODY_X[0] - 0.5) < 0.25
# The background's samples: beside and below the box, by these fractions of its longer side.
_BACKGROUND_OFFSETS = np.array([0.15, 0.3, 0.45, 0.6])
_BACKGROUND_Y = np.linspace(0.1, 1.15, 6)


def describe_track_window(window: Window, track: TrackWindow) -> NDArray[np.float32]:
    """Return the motion descriptor, the mean pose descriptor and the mean image embedding."""
    frames = {frame.index: frame for frame in window.frames}
    poses = [compute_pose_descriptor(frames[x.frame_index].parts, x.box) for x in track.people]
    appearance = np.mean([person.appearance for person in track.people], 0)
    motion = compute_motion_descriptor(window, track)
    return np.concatenate([motion, np.mean(poses, 0), appearance], dtype=np.float32)


def compute_motion_descriptor(window: Window, track: TrackWindow) -> NDArray[np.float32]:
    """Measure the motion of a person's box, and the optical flow within it.

    Returns:
        (MOTION_WIDTH,) values, in the order of the list below. The first four are signed
        horizontal velocities; mirroring changes no other.
    """
    start, stop = track.frame_range.start, track.frame_range.stop
    frames, boxes = window.frames[start:stop], track.boxes[start:stop]
    sizes = np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
    length = sizes.max(1).mean()
    step_count = max(len(frames) - 1, 1)
    duration_s = max(frames[-1].start_s - frames[0].start_s, 1e-3)
    samples = _sample_flow(
        [frame.flow for frame in frames[:step_count]], boxes[:step_count], length
    )
    body, background = (values * (len(frames) > 1) for values in samples)

    edge_shifts = boxes[-1] - boxes[0] - np.tile(background.sum(0), 2)
    left, top, right, bottom = edge_shifts / (duration_s * length)
    width_rate, height_rate = np.log(sizes[-1] / sizes[0]) / duration_s
    to_speed = step_count / (duration_s * length)
    # Time, band, row, column, and x or y.
    flow = (body - background[:, None, None]).reshape(step_count, _BAND_COUNT, 4, 8, 2) * to_speed
    band_flow = flow[:, :, :, _IS_CENTRAL].mean((2, 3))
    trunk_flow = band_flow[:, :2].mean(1)
    speeds = np.linalg.norm(flow, axis=-1)
    deformation = np.linalg.norm(
        flow[:, :, :, _IS_CENTRAL] - trunk_flow[:, None, None, None], axis=-1
    )
    oscillation = speeds.mean(0) - np.linalg.norm(flow.mean(0), axis=-1)

    middle = track.frame_range[len(frames) // 2]
    others = np.reshape([x.boxes[middle] for x in window.tracks if x is not track], (-1, 4))
    box = track.boxes[middle]
    distances = np.linalg.norm(others[:, :2] + others[:, 2:] - box[:2] - box[2:], axis=1) / 2
    size_ratios = abs(np.log(np.maximum((others[:, 2:] - others[:, :2]).max(1), 1) / length))
    values = [
        [(left + right) / 2, *band_flow[..., 0].mean(0)],
        [top, bottom, width_rate, height_rate, *band_flow[..., 1].mean(0)],
        speeds.mean((0, 2, 3)),
        np.quantile(speeds.max((2, 3)), 0.75, axis=0),
        deformation.mean((0, 2, 3)),
        oscillation.mean((1, 2)),
        oscillation.max((1, 2)),
        band_flow.std(0).ravel(),
        [np.linalg.norm(background, axis=1).mean() * to_speed],
        [np.log(length / 100), duration_s, np.mean([x.confidence for x in track.people])],
        [
            ojla.box_iou(box, others).max(initial=0),
            np.min(distances / length + size_ratios, initial=3),
        ],
    ]
    return np.concatenate(values, dtype=np.float32).clip(-50, 50)


def _sample_flow(
    flows: list[NDArray[np.uint8]], boxes: NDArray, length: float
) -> tuple[NDArray, NDArray]:
    """Return the flow (T, 12, 8, 2) within boxes (T, 4), and the median flow (T, 2) around them."""
    height, width, _ = flows[0].shape

    def read_points(x: NDArray, y: NDArray) -> NDArray:
        pixels = y.clip(0, height - 1).astype(int) * width + x.clip(0, width - 1).astype(int)
        pairs = zip(flows, pixels, strict=True)
        return dequantize_flow(np.stack([flow.reshape(-1, 2).take(i, 0) for flow, i in pairs]))

    left, top, right, bottom = boxes.T[..., None, None]
    offsets = _BACKGROUND_OFFSETS * length
    around = read_points(
        np.concatenate([left - offsets, right + offsets], -1),
        top + _BACKGROUND_Y[:, None] * (bottom - top),
    ).reshape(len(flows), -1, 2)
    body = read_points(left + _BODY_X * (right - left), top + _BODY_Y * (bottom - top))
    middle = around.shape[1] // 2
    return body, np.sort(around, 1)[:, middle - 1 : middle + 1].mean(1)
