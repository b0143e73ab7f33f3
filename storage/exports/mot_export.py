"""Exports the table `tracks` as MOTChallenge text."""

from pathlib import Path

import numpy as np

from tubeflow.errors import ConfigurationError
from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.exports.export_options import ExportOptions
from tubeflow.storage.formats.video_names import shorten_video_names
from tubeflow.storage.store import Store
from tubeflow.storage.store.paths import build_video_output_path
from tubeflow.storage.store.queries import batch_records
from tubeflow.storage.store.track_tables import Tracks

_ROW_FORMAT = "%d,%d,%.2f,%.2f,%.2f,%.2f,%.4f,-1,-1,-1"


def export_mot(store: Store, options: ExportOptions) -> list[Path]:
    """Write one video's file, or a directory of `SEQUENCE.txt`. `min_score` applies to boxes.

    Raises:
        ConfigurationError: A video has no tracks, labels are selected, or a file would hold
            several videos.
    """
    if options.labels:
        raise ConfigurationError("--label does not apply to the format mot: tracks have no labels.")
    if names := [record.video for record in options.records if not record.tracks_key]:
        raise ConfigurationError(
            f"No tracks are stored for {len(names):,} of the videos, such as {names[0]}. "
            "Run `tubeflow status` for the command that adds them, or select other videos."
        )
    if options.is_directory:
        names = shorten_video_names([record.video for record in options.records])
        paths = [build_video_output_path(options.output_path, name, ".txt") for name in names]
        options.validate_overwrite(paths)
    elif len(options.records) == 1:
        paths = [options.output_path]
    else:
        raise ConfigurationError(
            f"A MOTChallenge file holds one video, not {len(options.records):,}. Name one video, "
            "or specify a directory and --format mot."
        )
    remaining_paths = iter(paths)
    for records in batch_records(options.records):
        tracks_by_video = store.read_tracks(records)
        for record in records:
            _write_tracks(next(remaining_paths), tracks_by_video[record.video], options.min_score)
    return paths


def _write_tracks(path: Path, tracks: Tracks, min_score: float) -> None:
    """Write rows of `frame, id, x, y, w, h, score`. Frames, IDs and pixels are 1-based."""
    top_left, bottom_right = tracks.boxes[:, :2], tracks.boxes[:, 2:]
    rows = np.column_stack([
        tracks.frames + 1, tracks.actor_ids + 1, top_left + 1, bottom_right - top_left,
        tracks.scores,
    ])  # fmt: skip
    order = np.lexsort((tracks.actor_ids, tracks.frames))
    with write_file_atomically(path) as temporary_path:
        np.savetxt(temporary_path, rows[order[tracks.scores[order] >= min_score]], _ROW_FORMAT)
