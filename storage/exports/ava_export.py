"""Samples stored detections once a second, and exports them as AVA's CSV."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from tubeflow.errors import ConfigurationError
from tubeflow.storage.atomic_write import write_file_atomically, write_text_atomically
from tubeflow.storage.exports.export_options import ExportOptions
from tubeflow.storage.filesystem import Location, parse_location
from tubeflow.storage.formats.ava import BOX_COLUMNS, read_label_map
from tubeflow.storage.formats.video_names import shorten_video_names
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import CORNERS, VideoRecord, compute_frame_times

#: AVA's tools cut each film at this time, into a directory such as `videos_15min`.
CLIP_START_S = 900
#: Covers the rounding of a timestamp that is nominally a whole second.
_TIME_TOLERANCE_S = 1e-4


def get_time_offset_s(video_path: Location | str) -> int:
    """Return the AVA timestamp of a video's first frame."""
    return CLIP_START_S if "15min" in parse_location(video_path).parent.name else 0


def sample_key_frames(
    store: Store, record: VideoRecord, class_ids: Mapping[str, int]
) -> pd.DataFrame:
    """Return the detections on the frames that are displayed at whole seconds.

    Args:
        store: The store of `record`.
        record: A video with a frame size.
        class_ids: The ID of each label to return.

    Returns:
        AVA's BOX_COLUMNS, with one row per box and label.
    """
    detections = store.read_detections(record)
    start_s, stop_s = (
        compute_frame_times(detections.frames + offset, detections, record.fps) for offset in (0, 1)
    )
    first_seconds, stop_seconds = (
        np.ceil(times - _TIME_TOLERANCE_S).astype(np.int64) for times in (start_s, stop_s)
    )
    second_counts = np.maximum(stop_seconds - first_seconds, 0)  # A frame may last several.
    indices = np.repeat(np.arange(len(detections)), second_counts)
    seconds = first_seconds[indices] + np.arange(len(indices)) - np.searchsorted(indices, indices)
    columns = [index for index, label in enumerate(record.labels) if label in class_ids]
    boxes = (detections.boxes[indices] / np.tile([record.width, record.height], 2)).clip(0, 1)
    ids = np.array([class_ids[record.labels[column]] for column in columns], np.int64)
    return pd.DataFrame({
        "video": record.video,
        "timestamp": np.repeat(seconds + get_time_offset_s(record.path), len(columns)),
        **dict(zip(CORNERS, np.repeat(boxes, len(columns), axis=0).T, strict=True)),
        "class_id": np.tile(ids, len(indices)),
        "score": detections.scores[indices][:, columns].ravel(),
    })  # fmt: skip


def export_ava(store: Store, options: ExportOptions) -> list[Path]:
    """Write AVA's CSV. Without a label map, number the labels from 1 and write one beside it."""
    options.validate_video_files()
    paths = [options.output_path]
    labels = dict.fromkeys(label for record in options.records for label in record.labels)
    if options.label_map_path:
        label_map = read_label_map(options.label_map_path.expanduser())
        if labels.keys().isdisjoint(label_map.values()):
            raise ConfigurationError(
                f"{options.label_map_path} has none of the store's labels, such as "
                f"{next(iter(labels))!r}. Omit --label-map, or specify another."
            )
    else:
        label_map = dict(enumerate(labels, 1))
        paths.append(options.output_path.with_suffix(".pbtxt"))
        options.validate_overwrite(paths)
        write_text_atomically(paths[1], "".join(map(_format_label, label_map.items())))
    class_ids = {
        label: class_id
        for class_id, label in label_map.items()
        if not options.labels or label in options.labels
    }
    video_ids = shorten_video_names([record.video for record in options.records])
    tables = (
        sample_key_frames(store, record, class_ids).assign(video=video_id)
        for record, video_id in zip(options.records, video_ids, strict=True)
    )
    _write_boxes(paths[0], (table[table["score"] >= options.min_score] for table in tables))
    return paths


def _format_label(item: tuple[int, str]) -> str:
    name = item[1].replace("\\", "\\\\").replace('"', '\\"')
    return f'item {{\n  name: "{name}"\n  id: {item[0]}\n}}\n'


def _write_boxes(path: Path, tables: Iterable[pd.DataFrame]) -> None:
    """Write tables of BOX_COLUMNS as one CSV file without a header."""
    with (
        write_file_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        for table in tables:
            table[BOX_COLUMNS].to_csv(file, header=False, index=False, float_format="%.6g")
