"""Template values for the report's timelines, thumbnails and charts."""

import base64
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

import ojla
from tubeflow.errors import VideoError
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.video import Source, probe_video, read_images
from tubeflow.tasks.reporting import overlays

#: The minimum tube IoU at which the confusion matrix pairs a prediction with a ground-truth tube.
CONFUSION_MIN_IOU = 0.2
GROUND_TRUTH_COLOUR = (255, 255, 255)
THUMBNAIL_LONG_SIDE = 360


@dataclass(frozen=True)
class TimelineBar:
    """A tube on a timeline. `cause` is its category from `ojla.causes`, if it was evaluated."""

    start_frame: int
    stop_frame: int
    label: int
    label_name: str
    score: float
    cause: str = ""

    @classmethod
    def from_tube(cls, tube: ojla.Tube, labels: Sequence[str], cause: str = "") -> Self:
        """Create the bar of a tube whose label indexes `labels`."""
        return cls(
            tube.start_frame, tube.stop_frame, tube.label, labels[tube.label], tube.score, cause
        )

    @property
    def colour(self) -> str:
        """The colour of the label's boxes, in CSS notation."""
        return "#" + bytes(overlays.get_label_colour(self.label)).hex()


def build_timeline(
    video_name: str,
    record: VideoRecord | None,
    ground_truth: Sequence[TimelineBar],
    predictions: Sequence[TimelineBar],
    caption: str = "",
) -> dict[str, Any]:
    """Arrange one video's bars in rows in which no two overlap.

    Args:
        video_name: The timeline's title.
        record: The source of the duration. Without it, the timeline ends with the last bar.
        ground_truth: The bars of the upper rows.
        predictions: The bars of the lower rows.
        caption: Shown below the title. A failed video shows "failed" instead.
    """
    stop_frames = [bar.stop_frame for bar in (*ground_truth, *predictions)]
    return {
        "video": video_name,
        "frame_count": max([record.frames if record else 0, 1, *stop_frames]),
        "duration_s": record.frames / record.fps if record and record.fps else None,
        "caption": "failed" if record and record.status == "failed" else caption,
        "ground_truth": _pack_rows(ground_truth),
        "predictions": _pack_rows(predictions),
    }


def _pack_rows(bars: Sequence[TimelineBar]) -> list[list[TimelineBar]]:
    rows: list[list[TimelineBar]] = []
    for bar in sorted(bars, key=lambda bar: (bar.start_frame, -bar.score)):
        if row := next((row for row in rows if row[-1].stop_frame <= bar.start_frame), None):
            row.append(bar)
        else:
            rows.append([bar])
    return sorted(rows, key=lambda row: -max(bar.score for bar in row))


def build_thumbnail(
    source: Source,
    tube: ojla.Tube,
    labels: Sequence[str],
    store: Store | None,
    record: VideoRecord | None,
    ground_truth: Sequence[ojla.Tube] = (),
    cause: str = "",
) -> dict[str, Any]:
    """Draw a tube's middle frame, with the ground-truth boxes in white.

    `store` and `record` provide the frame's timestamp; without them the decoder cannot seek.

    Returns:
        Template values. `jpeg` is in base64, and is empty if the video cannot be read.
    """
    frame_index = (tube.start_frame + tube.stop_frame) // 2
    boxes = overlays.build_box_overlays(frame_index, [tube], labels) + [
        overlays.BoxOverlay(overlay.box, (), GROUND_TRUTH_COLOUR)
        for overlay in overlays.build_box_overlays(frame_index, ground_truth, labels)
    ]
    start_times: Mapping[int, float | None] = {frame_index: None}
    if store and record:
        start_times = overlays.read_start_times(store, record, [frame_index])
    jpeg = io.BytesIO()
    with suppress(VideoError, OSError):
        info = probe_video(source.path)
        source_size = info.width, info.height
        size = overlays.scale_size(source_size, THUMBNAIL_LONG_SIDE)
        for _, rgb in read_images(source, start_times, size):
            overlays.draw_boxes(rgb, boxes, source_size).save(jpeg, "JPEG", quality=80)
    return {
        "video": source.video,
        "frame_index": frame_index,
        "bar": TimelineBar.from_tube(tube, labels, cause),
        "ground_truth_labels": sorted({labels[true_tube.label] for true_tube in ground_truth}),
        "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
    }


def format_curve_points(recall: Sequence[float], precision: Sequence[float]) -> str:
    """Format a precision-recall curve as unique SVG points from 0 to 100, rounded to 0.5."""
    if not len(recall):
        return ""
    x, y = np.append(0, recall), 1 - np.append(precision[0], precision)
    points = np.round(200 * np.stack([x, y], axis=1)) / 2
    return " ".join(dict.fromkeys(f"{x:g},{y:g}" for x, y in points.tolist()))


def build_confusion_matrix(
    ground_truth: Mapping[str, Sequence[ojla.Tube]],
    predictions: Mapping[str, Sequence[ojla.Tube]],
    labels: Sequence[str],
    protocol: str,
) -> dict[str, Any]:
    """Count, for each ground-truth tube, the label of the top-scoring prediction that overlaps it.

    Returns:
        Template values: a row for each ground-truth label, and a last column for no overlap.
    """
    unmatched_label = len(labels)
    counts: Counter[tuple[int, int]] = Counter()
    for video_name, true_tubes in ground_truth.items():
        ranked_tubes = sorted(predictions.get(video_name, ()), key=lambda tube: -tube.score)
        overlaps = ojla.tube_iou(true_tubes, ranked_tubes, protocol) >= CONFUSION_MIN_IOU
        for true_tube, row in zip(true_tubes, overlaps, strict=True):
            predicted_label = ranked_tubes[row.argmax()].label if row.any() else unmatched_label
            counts[true_tube.label, predicted_label] += 1
    rows = sorted({true_label for true_label, _ in counts})
    columns = sorted({*rows, *(predicted_label for _, predicted_label in counts), unmatched_label})
    return {
        "min_iou": CONFUSION_MIN_IOU,
        "columns": [[*labels, "no tube"][label] for label in columns],
        "rows": [
            {"name": labels[row], "diagonal_index": columns.index(row),
             "counts": [counts[row, column] for column in columns]}
            for row in rows
        ],
    }  # fmt: skip
