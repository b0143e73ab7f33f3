"""Reads examples from a table of time ranges, or from the annotations that `train` reads."""

import logging
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ojla import Tube
from ojla.tube import compute_paired_iou
from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.formats.column_names import normalize_name
from tubeflow.storage.formats.parsers import read_rows
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.tasks.config.labels import MAX_LABEL_LENGTH
from tubeflow.tasks.retrieval.collection import Collection
from tubeflow.tasks.retrieval.examples import (
    Example,
    parse_time,
    read_track_tables,
    resolve_video_name,
)

logger = logging.getLogger(__name__)

_REQUIRED_COLUMNS = ("video", "start_s", "stop_s", "label")
_COLUMNS_BY_ALIAS = {
    "start": "start_s", "stop": "stop_s", "end": "stop_s", "ends": "stop_s", "accepted": "accepted",
}  # fmt: skip
_TRUE_VALUES, _FALSE_VALUES = ("true", "yes", "y", "1", "1.0"), ("false", "no", "n", "0", "0.0")
_DATA_HINT = "For the annotations that `train` reads, add --data with the videos' directory."
# A track is an annotated tube's person if their boxes have this IoU, on average over the tube.
_MIN_TUBE_IOU = 0.2


def read_example_table(path: Path, collection: Collection) -> list[Example]:
    """Read the columns video, start_s, stop_s and label, and optionally actor_id and accepted.

    Raises:
        DatasetError: The file is unreadable, lacks a column, or has an invalid row, which is named.
    """
    if path.suffix.lower() not in (".csv", ".tsv", ".parquet"):
        raise DatasetError(f"{path} is not a .csv, .tsv or .parquet file. {_DATA_HINT}")
    parsed = read_rows(path)
    table = parsed.table.rename(columns=lambda x: _COLUMNS_BY_ALIAS.get(normalize_name(x), x))
    if table.empty:
        raise DatasetError(f"{path} has no example. Add a row for each time range.")
    for name in (*_REQUIRED_COLUMNS, "accepted"):
        if (count := [*table.columns].count(name)) > 1 or (name in _REQUIRED_COLUMNS and not count):
            raise DatasetError(
                f"{path} has {count or 'no'} columns {name}. Its first row must name the columns "
                f"{', '.join(_REQUIRED_COLUMNS)}. {_DATA_HINT}"
            )
    resolve_name, examples = cache(partial(resolve_video_name, collection)), []
    for index, row in table.astype(object).fillna("").iterrows():
        location = parsed.format_location(index)
        try:
            fields = _parse_row({name: str(value) for name, value in row.items()})
            examples.append(Example(resolve_name(str(row["video"])), location=location, **fields))
        except ConfigurationError as error:
            raise DatasetError(f"{location}: {error}") from None
    return examples


def _parse_row(cells: Mapping[str, str]) -> dict[str, Any]:
    for name in _REQUIRED_COLUMNS:
        if not cells[name].strip():
            raise ConfigurationError(f"{name} is empty.")
    start_s, stop_s = parse_time(cells["start_s"]), parse_time(cells["stop_s"])
    if stop_s <= start_s:
        raise ConfigurationError(f"stop_s={stop_s:g} must be greater than start_s={start_s:g}.")
    label = " ".join(cells["label"].split())
    if len(label) > MAX_LABEL_LENGTH:
        raise ConfigurationError(f"label has more than {MAX_LABEL_LENGTH} characters.")
    actor_id = cells.get("actor_id", "").strip().removesuffix(".0")
    if actor_id and not (actor_id.isdecimal() and len(actor_id) < 10):
        raise ConfigurationError(f"actor_id must be empty or an integer; got {actor_id!r}.")
    accepted = cells.get("accepted", "").strip().lower()
    if accepted not in ("", *_TRUE_VALUES, *_FALSE_VALUES):
        raise ConfigurationError(f"accepted must be true, false or empty; got {accepted!r}.")
    return {
        "start_s": start_s, "stop_s": stop_s, "label": label,
        "actor_id": int(actor_id) if actor_id else None,
        "is_accepted": accepted not in _FALSE_VALUES,
    }  # fmt: skip


def read_annotated_examples(
    name: str, data_directory: Path, split: int, available_only: bool, collection: Collection
) -> Iterator[Example]:
    """Yield an example for each training tube of a data set, with the track that it overlaps most.

    The number of tubes that overlap no track is logged.

    Args:
        name: A public data set's name, or the path of annotations.
        data_directory: As for `load_dataset`.
        split: As for `load_dataset`.
        available_only: Skip the annotated videos that the store lacks.
        collection: The store's videos.

    Raises:
        DatasetError: The annotations are malformed, or name a video that the store lacks.
    """
    dataset, annotations = load_dataset(name, data_directory, split), {}
    videos_by_path = {record.path: video for video, record in collection.records.items()}
    for annotated in dataset.train:
        if video := videos_by_path.get(str(annotated.source.path)):
            annotations[video] = annotated
        elif not available_only:
            raise DatasetError(
                f"{name} annotates {annotated.source.path}, which has no embeddings in the store. "
                "Run `tubeflow detect` on it, or add --available-only."
            )
    unmatched_count = 0
    for video, tracks, embeddings in read_track_tables(collection, annotations):
        for tube in annotations[video].tubes if annotations[video].has_annotations else ():
            if rows := _match_tube(tube, tracks, embeddings):
                yield Example(
                    video, tracks.start_s[rows[0]], tracks.stop_s[rows[-1]],
                    dataset.labels[tube.label], f"{name}, {video}", int(tracks.actor_ids[rows[0]]),
                )  # fmt: skip
            else:
                unmatched_count += 1
    if unmatched_count:
        logger.warning("Annotated tubes that overlap no track are skipped: %d.", unmatched_count)


def _match_tube(tube: Tube, tracks: Tracks, embeddings: Embeddings) -> list[int]:
    """Return the rows, during the tube, of the embedded track that overlaps it, if there is one."""
    is_during = (embeddings.start_frames < tube.stop_frame) & (
        embeddings.stop_frames > tube.start_frame
    )
    rows = np.flatnonzero(
        (tracks.frames >= tube.start_frame)
        & (tracks.frames < tube.stop_frame)
        & np.isin(tracks.actor_ids, embeddings.actor_ids[is_during])
    )
    tube_boxes = tube.boxes[tracks.frames[rows] - tube.start_frame]
    sums = np.bincount(
        tracks.actor_ids[rows], compute_paired_iou(tracks.boxes[rows], tube_boxes), minlength=1
    )
    is_match = sums.max() >= _MIN_TUBE_IOU * len(tube.boxes)
    return rows[tracks.actor_ids[rows] == sums.argmax()].tolist() if is_match else []
