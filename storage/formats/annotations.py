"""The format-independent annotation of one video, and constructors of ground-truth tubes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.video import MAX_FRAMES, Size, VideoInfo

#: Labels that name a person rather than an action, in lower case.
PERSON_LABELS = ("person", "pedestrian", "people", "human", "actor")


@dataclass(frozen=True)
class VideoAnnotation:
    """The annotation of one video, not yet matched to a video file.

    Attributes:
        names: Candidate names of the video, in order of preference.
        labels: The names that `Tube.label` indexes.
        size: The (width, height) in pixels that the boxes refer to, if known.
        annotated_frames: The frames that were annotated, if the format limits them.
        numbering: The method of `Numbering` that the frame indices follow.
        uses_stored_pixels: Whether the annotation tool, like CVAT, rotates the video but ignores
            its sample aspect ratio and mirroring.
    """

    names: tuple[str, ...]
    labels: Sequence[str]
    tubes: Sequence[Tube]
    size: Size | None = None
    frame_count: int | None = None
    annotated_frames: range | None = None
    numbering: Literal["decoded", "timestamps"] = "decoded"
    uses_stored_pixels: bool = False


def transform_boxes(
    boxes: NDArray, source_size: Size, target_size: Size, info: VideoInfo | None = None
) -> NDArray:
    """Scale boxes (N, 4) between frame sizes. With `info`, also reverse that video's mirroring."""
    corners = boxes.reshape(-1, 2, 2) * np.divide(target_size, source_size)
    if info and (axis := info.mirrored_axis) is not None:
        corners[:, :, axis] = target_size[axis] - corners[:, ::-1, axis]
    return corners.reshape(-1, 4)


def clip_tube(tube: Tube, frames: range) -> Tube | None:
    """Return the part of `tube` within `frames`, or None if it has none."""
    start, stop = max(tube.start_frame, frames.start), min(tube.stop_frame, frames.stop)
    if start >= stop:
        return None
    rows = slice(start - tube.start_frame, stop - tube.start_frame)
    return replace(tube, start_frame=start, boxes=tube.boxes[rows], scores=tube.scores[rows])


def create_ground_truth_tube(
    label: int, start_frame: int, boxes: ArrayLike, actor_id: int = 0
) -> Tube:
    """Create a tube whose scores are all 1, from boxes of shape (frame_count, 4)."""
    corners = np.asarray(boxes, np.float32).reshape(-1, 4)
    return Tube(label, 1.0, start_frame, corners, np.ones(len(corners), np.float32), actor_id)


def interpolate_tube(label: int, frames: ArrayLike, boxes: ArrayLike, actor_id: int = 0) -> Tube:
    """Create a ground-truth tube by linear interpolation between annotated frames.

    Args:
        frames: Strictly increasing 0-based frame indices, of shape (box_count,).
        boxes: x1, y1, x2, y2 in pixels, of shape (box_count, 4).

    Raises:
        DatasetError: A frame or box is invalid. The caller prefixes the message with the file.
    """
    frames, boxes = np.asarray(frames, float), np.asarray(boxes, float)
    for is_invalid, cause in (
        (
            (frames < 0) | (frames > MAX_FRAMES) | (frames % 1 != 0),
            f"is not an integer from 0 to {MAX_FRAMES:,}",
        ),
        (np.diff(frames, prepend=-1) <= 0, "has two boxes, or is out of order"),
        (~np.isfinite(boxes).all(axis=1), "has a box with a non-finite coordinate"),
        ((boxes[:, 2:] < boxes[:, :2]).any(axis=1), "has an inverted box (x2 < x1 or y2 < y1)"),
    ):
        if is_invalid.any():
            raise DatasetError(f"frame {frames[is_invalid.argmax()]:g} {cause}")
    all_frames = np.arange(frames[0], frames[-1] + 1)
    corners = np.stack([np.interp(all_frames, frames, column) for column in boxes.T], axis=1)
    return create_ground_truth_tube(label, int(frames[0]), corners, actor_id)
