"""Selects the tubes or search results of a review."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ojla import Tube
from tubeflow.errors import ConfigurationError
from tubeflow.storage.formats.annotations import clip_tube, interpolate_tube
from tubeflow.storage.store import Store
from tubeflow.storage.store.queries import batch_records, select_videos, validate_labels
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.video import DEFAULT_FPS
from tubeflow.tasks.retrieval.similarity_search import search_tracks

MAX_RESULT_COUNT = 10_000
#: Of a longer result, only the best part of this duration is shown and decided on.
MAX_DURATION_S = 8.0
# With `uncertain`, a search's results are selected from this many times as many.
_UNCERTAIN_POOL_FACTOR = 10


class ReviewResult(NamedTuple):
    """A tube to decide on. `Tube.label` is not used."""

    record: VideoRecord
    label: str
    tube: Tube


def select_tube_results(
    store: Store, labels: Collection[str], limit: int, uncertain: bool
) -> list[ReviewResult]:
    """Return up to `limit` stored tubes: the best, or those whose score is nearest to 0.5.

    Raises:
        ConfigurationError: A label is unknown, `limit` is too large, or no tube matches.
        StoreError: The store has no finished video.
    """
    _validate_limit(limit)
    records = select_videos(store)
    validate_labels(records, labels)
    selected = None
    for batch in batch_records(records):
        rows = store.read_table("tubes", batch).to_pandas()
        rows = rows[rows.label.isin(labels)] if labels else rows
        selected = _select_rows(pd.concat([selected, rows]), limit, uncertain)
    if selected is None or selected.empty:
        raise ConfigurationError(
            f"The store has no tube{' of ' * bool(labels)}{', '.join(labels)}. "
            "Review a search instead, with --query TEXT."
        )
    results = []
    for batch in batch_records([store.records[video] for video in selected.video.unique()]):
        tubes = store.read_tubes(batch)
        for row in selected[selected.video.isin(tubes)].itertuples():
            record = store.records[row.video]
            tube = _shorten_tube(tubes[row.video][row.tube_id], record)
            results.append(ReviewResult(record, row.label, tube))
    return results


def select_search_results(
    store: Store,
    labels: Sequence[str],
    limit: int,
    uncertain: bool,
    text: str | None,
    **example: Any,
) -> list[ReviewResult]:
    """Return up to `limit` results of a search, as tubes with their tracks' boxes.

    Args:
        store: The store to search.
        labels: The name of the action, as the only element. Empty selects `text`.
        limit: The maximum number of results.
        uncertain: Select the scores nearest to 0.5 instead of the highest.
        text: As for `search_tracks`.
        **example: `like`, `at` and `actor_id`, as for `search_tracks`.

    Raises:
        ConfigurationError: The action has no name or several, or nothing matches.
        TubeflowError: As for `search_tracks`.
    """
    _validate_limit(limit)
    if len(labels) > 1 or not (label := " ".join((labels[0] if labels else text or "").split())):
        raise ConfigurationError("Name the searched action with one --label NAME.")
    pool_size = limit * _UNCERTAIN_POOL_FACTOR if uncertain else limit
    matches = _select_rows(search_tracks(store, text, limit=pool_size, **example), limit, uncertain)
    results = []
    for batch in batch_records([store.records[video] for video in matches.video.unique()]):
        tracks_by_video = store.read_tracks(batch)
        for match in matches[matches.video.isin(tracks_by_video)].itertuples():
            record, tracks = store.records[match.video], tracks_by_video[match.video]
            rows = np.flatnonzero(
                (tracks.actor_ids == match.actor_id)
                & (tracks.frames >= match.start_frame)
                & (tracks.frames < match.stop_frame)
            )
            if len(rows):
                tube = interpolate_tube(0, tracks.frames[rows], tracks.boxes[rows], match.actor_id)
                tube = _shorten_tube(replace(tube, score=match.score), record)
                results.append(ReviewResult(record, label, tube))
    if not results:
        raise ConfigurationError("The search has no result, so there is nothing to review.")
    return results


def _validate_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_RESULT_COUNT:
        raise ConfigurationError(f"--limit must be from 1 to {MAX_RESULT_COUNT:,}; got {limit}.")


def _select_rows(rows: pd.DataFrame, limit: int, uncertain: bool) -> pd.DataFrame:
    keys = abs(rows.score - 0.5) if uncertain else -rows.score
    return rows.iloc[np.argsort(keys.to_numpy(), kind="stable")[:limit]]


def _shorten_tube(tube: Tube, record: VideoRecord) -> Tube:
    """Return the best-scoring `MAX_DURATION_S` of a tube, or of equal ones the most central."""
    length = max(round(MAX_DURATION_S * (record.fps or DEFAULT_FPS)), 1)
    if len(tube.scores) <= length:
        return tube
    sums = np.append(0, tube.scores.cumsum(dtype=float))
    means = sums[length:] - sums[:-length]
    best_offsets = np.flatnonzero(means == means.max())
    start_frame = tube.start_frame + int(best_offsets[len(best_offsets) // 2])
    return clip_tube(tube, range(start_frame, start_frame + length)) or tube
