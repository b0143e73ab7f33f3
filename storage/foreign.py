"""Imports other tools' detections and tubes. An error names the file, the row and the cause."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ojla import Tube, fuse_classes
from tubeflow.errors import DatasetError
from tubeflow.storage.formats.class_scores import (
    has_row_per_class,
    parse_score_vectors,
    reorder_scores,
    resolve_labels,
)
from tubeflow.storage.formats.column_names import OPTIONAL_COLUMNS
from tubeflow.storage.formats.parsers import read_rows
from tubeflow.storage.formats.row_validation import ParsedTable
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import CORNERS, Detections, VideoRecord
from tubeflow.storage.store.sparse_scores import SCORE_BATCH_SIZE, SparseScores, split_frame_batches


@dataclass(frozen=True)
class ImportedDetections:
    """The content of a detection file.

    Attributes:
        labels: The names of the columns of `Detections.scores`.
        videos: Detections by video name.
        frame_rates: By video name, the frame rates that the file declares or implies.
        has_video_names: False if there is one video, which is named after the file.
    """

    labels: tuple[str, ...]
    videos: Mapping[str, Detections]
    frame_rates: Mapping[str, float] = field(default_factory=dict)
    has_video_names: bool = True


def read_detections(
    path: Path | str,
    labels: Sequence[str] | None = None,
    *,
    allow_extra_labels: bool = False,
    allow_sparse: bool = False,
) -> ImportedDetections:
    """Read detections from Parquet, CSV, MOT text, YOWO's files or a store.

    Args:
        path: The file or directory.
        labels: The expected labels, in the order of the returned scores. None uses the file's.
        allow_extra_labels: Whether to append the file's other labels to `labels`.
        allow_sparse: Whether to return `Detections.sparse_scores` for a large table with a row
            per class.

    Raises:
        DatasetError: The file is missing, empty or malformed, or has an unexpected label.
    """
    path = Path(path).expanduser()
    if store := open_store_table(path, "detections"):
        return _read_stored_detections(store, labels, allow_extra_labels)
    return parse_detections(read_rows(path), labels, allow_extra_labels, allow_sparse)


def parse_detections(
    rows: ParsedTable,
    labels: Sequence[str] | None = None,
    allow_extra_labels: bool = False,
    allow_sparse: bool = False,
) -> ImportedDetections:
    """Convert a parsed table to detections; `read_detections` describes the arguments."""
    frames, boxes = rows.parse_numbers("frame")[:, 0], rows.parse_numbers(*CORNERS)
    if not len(frames):
        raise DatasetError(f"{rows.path} contains no detections.")
    optional: dict[str, NDArray] = {
        name: rows.parse_numbers(name)[:, 0] for name in OPTIONAL_COLUMNS if name in rows
    }
    if is_class_specific := has_row_per_class(rows):
        if optional:
            raise DatasetError(
                f"{rows.path}: {', '.join(optional)} requires one row per box, with every label's "
                "score."
            )
        labels, label_indices = rows.parse_labels(labels, allow_extra_labels)
        scores = rows.parse_numbers("score")
    else:
        labels, scores = parse_score_vectors(rows, labels, allow_extra_labels)
    rows.validate_detections(frames, boxes, scores)
    if "no_action" in optional:
        rows.validate_detections(frames, boxes, optional["no_action"][:, None])

    videos, frame_rates = {}, dict(rows.frame_rates)
    for video_name, indices in rows.group_rows_by_video().items():
        rows.validate_box_counts(frames, indices)
        if is_class_specific:
            arrays = frames[indices], boxes[indices], label_indices[indices], scores[indices, 0]
            if allow_sparse and len(frames) * len(labels) > SCORE_BATCH_SIZE:
                videos[video_name] = _fuse_sparsely(*arrays, len(labels))
            else:
                videos[video_name] = Detections(*fuse_classes(*arrays, len(labels)))
        else:
            columns: dict[str, Any] = {name: column[indices] for name, column in optional.items()}
            videos[video_name] = Detections(
                frames[indices], boxes[indices], scores[indices], **columns
            )
        if "start_s" in optional and (fps := _estimate_frame_rate(videos[video_name])):
            frame_rates[video_name] = fps
    return ImportedDetections(labels, videos, frame_rates, rows.has_video_names)


def read_tubes(path: Path | str, labels: Sequence[str]) -> dict[str, list[Tube]]:
    """Read tubes from the OJLA authors' .mat, a store, or a table with a row per tube and frame.

    Args:
        path: The file or directory.
        labels: The expected labels.

    Returns:
        Tubes by video name. `Tube.label` indexes `labels`.

    Raises:
        DatasetError: The file is missing or malformed, or has a label outside `labels`.
    """
    return read_tube_table(Path(path).expanduser(), labels)[1]


def read_tube_table(
    path: Path, labels: Sequence[str] | None = None, *, allow_extra_labels: bool = False
) -> tuple[tuple[str, ...], dict[str, list[Tube]]]:
    """Read tubes and their labels. Without a `score` column, as in ground truth, scores are 1.

    Args:
        path: As for `read_tubes`.
        labels: The expected labels. None uses the file's.
        allow_extra_labels: Whether to append the file's other labels to `labels`.

    Returns:
        The labels that `Tube.label` indexes, and the tubes by video name.

    Raises:
        DatasetError: The file is malformed, or a tube has a gap, a repeated frame or two labels.
    """
    if store := open_store_table(path, "tubes"):
        return _read_stored_tubes(store, labels, allow_extra_labels)
    rows = read_rows(path)
    rows.validate_columns("video", "tube_id", "label", "frame", *CORNERS)
    frames, boxes = rows.parse_numbers("frame")[:, 0], rows.parse_numbers(*CORNERS)
    scores = rows.parse_numbers("score") if "score" in rows else np.ones((len(frames), 1))
    # These scores are only used for ranking, so their range is not validated.
    rows.validate_detections(frames, boxes, np.zeros_like(scores))
    labels, label_indices = rows.parse_labels(labels, allow_extra_labels)
    tube_scores = rows.parse_numbers("tube_score")[:, 0] if "tube_score" in rows else None
    actor_ids = rows.parse_actor_ids("actor_id" if "actor_id" in rows else "tube_id")
    if "actor_id" in rows:
        rows.parse_strings("actor_id")  # Rejects an empty cell.
    keys = pd.DataFrame({name: rows.parse_strings(name) for name in ("video", "tube_id")})
    tubes_by_video: dict[str, list[Tube]] = {}
    for (video_name, _), indices in keys.groupby(["video", "tube_id"], sort=False).indices.items():
        indices = indices[np.argsort(frames[indices], kind="stable")]
        for is_invalid, cause in (
            (np.diff(frames[indices]) == 0, "the tube has two boxes on this frame"),
            (np.diff(frames[indices]) > 1, "the tube has no box on the previous frame"),
            (np.diff(label_indices[indices]), "the tube has another label on the previous frame"),
        ):
            if is_invalid.any():
                raise rows.create_error(indices[np.flatnonzero(is_invalid)[0] + 1], cause)
        first_row = indices[0]
        score = float(scores[indices].mean() if tube_scores is None else tube_scores[first_row])
        tube = Tube(
            int(label_indices[first_row]), score, int(frames[first_row]),
            boxes[indices], scores[indices, 0], int(actor_ids[first_row]),
        )  # fmt: skip
        tubes_by_video.setdefault(video_name, []).append(tube)
    return labels, tubes_by_video


def open_store_table(path: Path, table_name: str) -> Store | None:
    """Open the store if `path` is its root or its `table_name` directory, else return None."""
    root = path.parent if path.name == table_name else path
    return Store(root) if (root / "videos").is_dir() and (root / table_name).is_dir() else None


def _fuse_sparsely(
    frames: NDArray, boxes: NDArray, label_indices: NDArray, scores: NDArray, label_count: int
) -> Detections:
    """Apply `fuse_classes` to batches of whole frames, and keep the non-zero scores."""
    order, batches, row_count = np.argsort(frames, kind="stable"), [], 0
    for start, stop in split_frame_batches(frames[order], label_count):
        rows = order[start:stop]
        fused = fuse_classes(
            frames[rows], boxes[rows], label_indices[rows], scores[rows], label_count
        )
        row_indices, columns = fused.scores.nonzero()
        values = fused.scores[row_indices, columns]
        batches.append((fused.frames, fused.boxes, row_count + row_indices, columns, values))
        row_count += len(fused.frames)
    frames, boxes, *entries = map(np.concatenate, zip(*batches, strict=True))
    sparse_scores = SparseScores(row_count, label_count, *entries)
    return Detections(frames, boxes, np.empty((row_count, 0), "f4"), sparse_scores=sparse_scores)


def _estimate_frame_rate(detections: Detections) -> float | None:
    """Return the median rate that `start_s` implies, or None if it implies none."""
    assert detections.start_s is not None
    frames, first_rows = np.unique(detections.frames, return_index=True)
    periods_s = np.diff(detections.start_s[first_rows]) / np.diff(frames)
    if not len(periods_s) or (median_s := np.median(periods_s)) <= 0:
        return None
    # The mean cancels the rounding of timestamps, and the median excludes pauses.
    return round(float(1 / periods_s[periods_s < 2 * median_s].mean()), 3)


def _select_stored_records(
    store: Store, labels: Sequence[str] | None, allow_extra_labels: bool
) -> tuple[tuple[str, ...], list[VideoRecord]]:
    """Return the labels and the videos with results, including those whose last attempt failed."""
    records = [record for record in store.records.values() if record.labels]
    names = [label for stored in dict.fromkeys(r.labels for r in records) for label in stored]
    return resolve_labels(names, labels, allow_extra_labels, store.root), records


def _read_stored_detections(
    store: Store, labels: Sequence[str] | None, allow_extra_labels: bool
) -> ImportedDetections:
    labels, records = _select_stored_records(store, labels, allow_extra_labels)
    videos = {}
    for record in records:
        detections = store.read_detections(record)
        scores = reorder_scores(detections.scores, record.labels, labels)
        videos[record.video] = replace(detections, scores=scores)
    frame_rates = {record.video: record.fps for record in records if record.fps}
    return ImportedDetections(labels, videos, frame_rates)


def _read_stored_tubes(
    store: Store, labels: Sequence[str] | None, allow_extra_labels: bool
) -> tuple[tuple[str, ...], dict[str, list[Tube]]]:
    all_labels, records = _select_stored_records(store, labels, allow_extra_labels=True)
    indices = {label: index for index, label in enumerate(all_labels)}
    tubes_by_video = {
        video_name: [
            replace(tube, label=indices[store.records[video_name].labels[tube.label]])
            for tube in tubes
        ]
        for video_name, tubes in store.read_tubes(records).items()
    }
    used_labels = {all_labels[tube.label] for tubes in tubes_by_video.values() for tube in tubes}
    resolve_labels(sorted(used_labels), labels, allow_extra_labels, store.root)
    return all_labels, tubes_by_video
