"""The probability of each label for each person and frame, from tracks and embeddings alone."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tubeflow.networks.classification.embedding_layout import DETECTOR_SCORE_COUNT
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.options import PeopleOptions
from tubeflow.networks.protocols import ActionScorer
from tubeflow.storage.store.schemas import Detections
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.tasks.config.labels import Labels

Floats = NDArray[np.float32]

# By `people.boxes`: the exponent of the actor score, which multiplies trained labels' scores.
_ACTOR_EXPONENTS = {"detr": 0.25, "single-shot": 0.5, "parts": 0.0}


def score_tracks(
    tracks: Tracks,
    embeddings: Embeddings,
    components: PipelineComponents,
    labels: Labels,
    options: PeopleOptions,
) -> Detections:
    """Score every row of `tracks` whose person has an embedding. No video is read.

    Returns:
        The detections in order of frame, with their `actor_ids`.
    """
    scores = np.zeros((len(tracks), len(labels.all_labels)), np.float32)
    is_scored = np.zeros(len(tracks), bool)
    windows_by_actor = dict(slice_by_actor(embeddings.actor_ids))
    for actor_id, rows in slice_by_actor(tracks.actor_ids):
        if windows := windows_by_actor.get(actor_id):
            track = _TrackScorer(embeddings, windows, tracks.frames[rows])
            scores[rows] = track.score_labels(components, labels, _ACTOR_EXPONENTS[options.boxes])
            is_scored[rows] = True
    order = np.flatnonzero(is_scored)[np.argsort(tracks.frames[is_scored], kind="stable")]
    scores = scores[order]
    action_scores = scores.sum(1) if components.score_type == "exclusive" else scores.max(1)
    return Detections(
        tracks.frames[order], tracks.boxes[order], scores, (1 - action_scores).clip(0),
        tracks.start_s[order], tracks.stop_s[order], tracks.shots[order], tracks.actor_ids[order],
    )  # fmt: skip


def slice_by_actor(actor_ids: NDArray[np.integer]) -> Iterator[tuple[int, slice]]:
    """Yield each id in the sorted `actor_ids`, with the slice that it fills."""
    values, starts, counts = np.unique(actor_ids, return_index=True, return_counts=True)
    for actor_id, start, count in zip(values.tolist(), starts, counts, strict=True):
        yield actor_id, slice(start, start + count)


class _TrackScorer:
    """One person's windows, and the frames to score."""

    def __init__(self, embeddings: Embeddings, windows: slice, frames: NDArray) -> None:
        vectors = embeddings.vectors[windows].astype(np.float32)
        self._features = np.ascontiguousarray(vectors[:, DETECTOR_SCORE_COUNT:])
        self._times_s = (embeddings.start_s[windows] + embeddings.stop_s[windows]) / 2
        starts, stops = embeddings.start_frames[windows], embeddings.stop_frames[windows]
        self._actor_scores, self._person_scores = (
            np.interp(frames, (starts + stops - 1) / 2, column)[:, None]
            for column in vectors[:, :DETECTOR_SCORE_COUNT].T
        )
        # The windows that contain each frame. In a gap, they are the two on either side of it.
        first = np.searchsorted(stops, frames, "right")
        stop = np.searchsorted(starts, frames, "right")
        ranges = np.where(stop > first, [first, stop], [first - 1, first + 1]).clip(0, len(starts))
        self._ranges, self._range_indices = np.unique(ranges, axis=1, return_inverse=True)

    def score_labels(
        self, components: PipelineComponents, labels: Labels, actor_exponent: float
    ) -> Floats:
        """Return the scores (frame_count, label_count) of the trained and then the text labels."""
        scores: NDArray = np.empty((len(self._range_indices), 0))
        if labels.trained_labels:
            scores = self._score_frames(components.action_scorer)
            # The actor detector knows nothing of the labels that `finetune` added.
            scores[:, : len(components.card.base_labels)] *= self._actor_scores**actor_exponent
        if labels.text_labels:
            assert components.load_text_scorer, "the architecture has no text_labels capability"
            scorer = components.load_text_scorer(labels.text_labels, labels.trained_labels)
            text_scores = self._score_frames(scorer)
            if components.score_type == "exclusive":
                scores = scores * (1 - text_scores.sum(1, keepdims=True)).clip(0)
                text_scores = text_scores * self._person_scores
            scores = np.hstack([scores, text_scores])
        return scores.astype(np.float32)

    def _score_frames(self, scorer: ActionScorer) -> Floats:
        # Section 4.4 of the chained paper: windows are averaged before the softmax.
        logits = scorer.compute_logits(self._features, self._times_s)
        sums = np.cumsum(np.vstack([np.zeros_like(logits[:1]), logits]), 0, np.float64)
        first, stop = self._ranges
        means = (sums[stop] - sums[first]) / (stop - first)[:, None]
        return scorer.compute_probabilities(means.astype(np.float32))[self._range_indices]
