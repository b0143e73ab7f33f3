"""Imports the person boxes of another detector or tracker, for `detect --person-boxes`."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tubeflow.errors import DatasetError
from tubeflow.storage.foreign import (
    open_store_table,
    parse_detections,
)
from tubeflow.storage.formats.annotations import PERSON_LABELS
from tubeflow.storage.formats.class_scores import has_row_per_class, parse_score_vectors
from tubeflow.storage.formats.parsers import read_rows
from tubeflow.storage.formats.person_boxes import PersonBoxes
from tubeflow.storage.formats.row_validation import ParsedTable
from tubeflow.storage.formats.video_names import match_videos
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import CORNERS, Detections, VideoRecord

logger = logging.getLogger(__name__)


def read_person_boxes(path: Path | str, video_names: Iterable[str]) -> dict[str, PersonBoxes]:
    """Read person detections or tracks, in any format that `read_detections` accepts.

    Args:
        path: The file or directory.
        video_names: The run's videos. A file without video names matches a sole video.

    Returns:
        The boxes of those of `video_names` that the file has.

    Raises:
        DatasetError: The file is missing or malformed, or no video name matches.
    """

    path = Path(path).expanduser()
    if store := open_store_table(path, "tracks") or open_store_table(path, "detections"):
        records = {name: record for name, record in store.records.items() if record.labels}
        return {
            name: _read_stored_people(store, record)
            for name, record in match_videos(records, video_names).items()
        }
    rows = read_rows(path)
    row_indices_by_video = rows.group_rows_by_video()
    rows = _select_people(rows)
    if "actor_id" in rows and (actor_ids := rows.parse_actor_ids("actor_id")).max(initial=-1) >= 0:
        videos = _convert_tracks(rows, actor_ids)
    else:
        detections = parse_detections(rows).videos
        videos = {name: _convert_detections(detections[name]) for name in detections}
    no_boxes = _sort_by_frame(np.empty(0), np.empty((0, 4)), np.empty(0))
    videos = dict.fromkeys(row_indices_by_video, no_boxes) | videos
    return match_videos(videos, video_names, is_unnamed=not rows.has_video_names)


def _select_people(rows: ParsedTable) -> ParsedTable:
    """Drop an object detector's other classes, and default missing scores to 1."""
    table = rows.table
    if not any(name.startswith("score") for name in table.columns):
        table = table.assign(score=1.0)
    if "label" in rows:
        labels = rows.parse_strings("label").str.lower()
        is_person = labels.isin(PERSON_LABELS).to_numpy(bool)
        is_numeric = labels.str.fullmatch(r"[0-9.]+").all()
        if is_person.any():
            table = table[is_person]
        elif is_numeric and labels.nunique() > 1 and not rows.first_label_number:
            raise DatasetError(
                f"{rows.path} has several numeric classes, and it is unknown which are people. "
                "Remove the rows of other objects and the class column, or use class names."
            )
    return replace(rows, table=table)


def _convert_tracks(rows: ParsedTable, actor_ids: NDArray[np.int64]) -> dict[str, PersonBoxes]:

    frames, boxes = rows.parse_numbers("frame")[:, 0], rows.parse_numbers(*CORNERS)
    is_class_specific = has_row_per_class(rows)
    scores = rows.parse_numbers("score") if "score" in rows else parse_score_vectors(rows, None)[1]
    rows.validate_detections(frames, boxes, scores)
    scores, videos = scores.max(axis=1), {}
    for video_name, indices in rows.group_rows_by_video().items():
        rows.validate_box_counts(frames, indices)
        is_tracked = actor_ids[indices] >= 0
        if not is_tracked.any():
            videos[video_name] = _sort_by_frame(frames[indices], boxes[indices], scores[indices])
            continue
        if not is_tracked.all():
            untracked_count = (~is_tracked).sum()
            logger.info(
                "%s: %d boxes have no actor_id, and are ignored.", video_name, untracked_count
            )
        indices = indices[is_tracked]
        indices = indices[np.lexsort((-scores[indices], actor_ids[indices], frames[indices]))]
        is_repeated = (np.diff(frames[indices]) == 0) & (np.diff(actor_ids[indices]) == 0)
        if is_repeated.any() and not is_class_specific:
            row_index = indices[is_repeated.argmax() + 1]
            raise rows.create_error(row_index, "this actor_id has two boxes on this frame")
        indices = indices[np.append(True, ~is_repeated)]  # The best of an actor's labels.
        videos[video_name] = _sort_by_frame(
            frames[indices], boxes[indices], scores[indices], actor_ids[indices]
        )
    return videos


def _read_stored_people(store: Store, record: VideoRecord) -> PersonBoxes:
    if not record.tracks_key:
        return _convert_detections(store.read_detections(record))
    tracks = store.read_tracks([record])[record.video]
    return _sort_by_frame(tracks.frames, tracks.boxes, tracks.scores, tracks.actor_ids)


def _convert_detections(detections: Detections) -> PersonBoxes:
    return _sort_by_frame(detections.frames, detections.boxes, detections.scores.max(axis=1))


def _sort_by_frame(
    frames: NDArray, boxes: NDArray, scores: NDArray, actor_ids: NDArray | None = None
) -> PersonBoxes:
    order = np.argsort(frames, kind="stable")
    return PersonBoxes(
        frames[order].astype(np.int32),
        boxes[order].astype(np.float32),
        np.minimum(scores[order], 1).astype(np.float32),
        None if actor_ids is None else actor_ids[order].astype(np.int32),
    )
