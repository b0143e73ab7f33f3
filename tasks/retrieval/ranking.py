"""From the logits of windows to the best time ranges, in bounded memory."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from tubeflow.networks.classification.embedding_layout import average_over_time
from tubeflow.networks.classification.few_shot_head import CONTEXT_S
from tubeflow.tasks.retrieval.collection import build_time_axis, find_track_starts

# A range extends while the logit stays above its peak less a drop. The drop is this fraction of
# the peak's height above the track's minimum, and at least _MIN_DROP.
_DROP_FRACTION = 0.5
_MIN_DROP = 1.0


class ScoredWindows(NamedTuple):
    """Consecutive rows of the table `embeddings`, with a logit in place of each embedding."""

    videos: NDArray[np.object_]
    actor_ids: NDArray[np.int32]
    start_frames: NDArray[np.int32]
    stop_frames: NDArray[np.int32]
    start_s: NDArray[np.float64]
    stop_s: NDArray[np.float64]
    logits: NDArray[np.floating]


class Match(NamedTuple):
    """One person during one half-open range."""

    video: str
    actor_id: int
    start_s: float
    stop_s: float
    score: float
    start_frame: int
    stop_frame: int


def rank_matches(blocks: Iterable[ScoredWindows], limit: int) -> list[Match]:
    """Return the `limit` best ranges, best first. A person's ranges do not overlap.

    A range is the run of windows around a peak of the smoothed logits, and has the peak's score.
    A peak whose range would contain a higher one is part of that one's range, or of none.
    """
    heap: list[tuple[float, Match]] = []
    for windows, is_start in _join_split_tracks(blocks):
        axis = build_time_axis(is_start, (windows.start_s + windows.stop_s) / 2)
        logits = average_over_time(windows.logits[:, None], axis, -CONTEXT_S, CONTEXT_S)[:, 0]
        starts = np.flatnonzero(is_start)
        track_bounds, track_indices = np.append(starts, len(logits)), is_start.cumsum() - 1
        minima, is_visited = np.minimum.reduceat(logits, starts), np.zeros(len(logits), bool)
        is_peak = (is_start | (logits >= np.roll(logits, 1))) & (
            np.roll(is_start, -1) | (logits >= np.roll(logits, -1))
        )
        peaks = np.flatnonzero(is_peak)
        for peak in peaks[np.argsort(-logits[peaks], kind="stable")]:
            height = float(logits[peak])
            if len(heap) == limit and height <= heap[0][0]:
                break
            if is_visited[peak]:
                continue
            track_index = track_indices[peak]
            track = range(*track_bounds[track_index : track_index + 2])
            level = height - max(_DROP_FRACTION * (height - minima[track_index]), _MIN_DROP)
            first = peak - _count_leading(logits[track.start : peak][::-1], level)
            stop = peak + _count_leading(logits[peak : track.stop], level)
            if not is_visited[first:stop].any():
                entry = height, _build_match(windows, track, first, stop, height)
                (heapq.heappush if len(heap) < limit else heapq.heappushpop)(heap, entry)
            is_visited[first:stop] = True
    return [match for _, match in sorted(heap, key=lambda entry: (-entry[0], entry[1]))]


def _join_split_tracks(
    blocks: Iterable[ScoredWindows],
) -> Iterator[tuple[ScoredWindows, NDArray[np.bool_]]]:
    """Yield blocks of whole tracks, each with the flags of `find_track_starts`."""
    pending = None
    for block in blocks:
        if pending:
            column_pairs: Iterable[Any] = zip(pending, block, strict=True)
            block = ScoredWindows._make(map(np.concatenate, column_pairs))
        is_start = find_track_starts(block.videos, block.actor_ids)
        if last_start := np.flatnonzero(is_start)[-1]:
            yield (
                ScoredWindows._make(column[:last_start] for column in block),
                is_start[:last_start],
            )
        pending = ScoredWindows._make(column[last_start:] for column in block)
    if pending:
        yield pending, find_track_starts(pending.videos, pending.actor_ids)


def _count_leading(logits: NDArray, level: float) -> int:
    """Count the logits before the first one below `level`."""
    return int(np.append(logits < level, True).argmax())


def _build_match(
    windows: ScoredWindows, track: range, first: int, stop: int, logit: float
) -> Match:
    def find_bounds(starts: NDArray, stops: NDArray) -> tuple[float, float]:
        # Consecutive windows overlap, so a range ends in the middle of the overlap.
        last = stop - 1
        start = max((starts[first] + stops[first - 1]) / 2, starts[first])
        end = min((stops[last] + starts[stop % len(starts)]) / 2, stops[last])
        return (
            float(starts[first] if first == track.start else start),
            float(stops[last] if stop == track.stop else end),
        )

    start_frame, stop_frame = map(int, find_bounds(windows.start_frames, windows.stop_frames))
    return Match(
        windows.videos[first], int(windows.actor_ids[first]),
        *find_bounds(windows.start_s, windows.stop_s), float(expit(logit)),
        start_frame, max(stop_frame, start_frame + 1),
    )  # fmt: skip
