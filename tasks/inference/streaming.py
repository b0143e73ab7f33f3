"""The stages of `score_video` with causal parameters, for frames that arrive in real time."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import ojla
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.storage.store.schemas import Detections
from tubeflow.storage.store.track_tables import Embeddings
from tubeflow.storage.video import Frame, Size, VideoInfo
from tubeflow.tasks.config.labels import Labels
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.inference.action_scoring import score_tracks
from tubeflow.tasks.inference.embedding import add_appearance
from tubeflow.tasks.inference.pipeline import embed_windows
from tubeflow.tasks.inference.track_rows import TrackCollector
from tubeflow.tasks.preprocessing.frame_sampling import (
    KeyFrameInterval,
    SamplingGrid,
    sample_frames,
    split_into_intervals,
)
from tubeflow.tasks.preprocessing.optical_flow import add_nearby_flows, compute_flow
from tubeflow.tasks.preprocessing.shot_detection import detect_shots
from tubeflow.tasks.tracking.key_frame_detection import KeyFrameDetector
from tubeflow.tasks.tracking.person_detection import PersonSelector
from tubeflow.tasks.tracking.track_builder import build_tracks
from tubeflow.tasks.tracking.track_types import TrackedInterval, select_tracking_parameters

logger = logging.getLogger(__name__)

#: A flash that lasts longer than this can count as a cut.
SHOT_LOOKAHEAD_S = 0.23
#: How long a window's embedding is kept. It exceeds the past context of every scorer.
EMBEDDING_HISTORY_S = 2.5


class ScoredInterval(NamedTuple):
    """The detections on the frames since the previous `ScoredInterval`."""

    #: In order of frame. Actor ids count from 0 in each call of `score_frames`.
    detections: Detections
    #: The last of those frames, and when it is displayed.
    last_frame: int
    last_time_s: float
    is_shot_over: bool


class StreamScorer:
    """Tracks and scores people with a short look-ahead, in constant memory.

    Args:
        components: A loaded model of any architecture.
        settings: Provides `flow`, `people` and `testing`.
        labels: The labels to score.
    """

    def __init__(self, components: PipelineComponents, settings: Settings, labels: Labels) -> None:
        self._components, self._settings, self._labels = components, settings, labels
        self._selector = PersonSelector(components, settings.people)
        self._has_warned = False

    def warm_up(self) -> None:
        """Load and compile what the first frames of a live source would otherwise wait for."""
        components, labels, info = self._components, self._labels, VideoInfo(320, 240, 10, 0)

        def create_image(index: int, size: Size | None) -> NDArray[np.uint8]:
            width, height = size or (info.width, info.height)
            return np.full((height, width, 3), 100 + 10 * index, np.uint8)

        frames = (Frame(i, i / 10, (i + 1) / 10, partial(create_image, i)) for i in range(2))
        self.score_frames(frames, info, lambda scored: None)
        ojla.Linker().update([[0, 0, 1, 1]], [[1.0]])
        if components.image_encoder:
            components.image_encoder.encode_images([create_image(0, None)])
        if labels.text_labels and components.load_text_scorer:
            components.load_text_scorer(labels.text_labels, labels.trained_labels)

    def score_frames(
        self,
        frames: Iterable[Frame],
        info: VideoInfo,
        on_interval: Callable[[ScoredInterval], None],
    ) -> None:
        """Score frames until they end.

        Args:
            frames: Frames with increasing indices, which may have gaps.
            info: Their size and rate.
            on_interval: Called for each key-frame interval, with or without people, before any
                further frame is read.
        """
        components, settings = self._components, self._settings
        grid = SamplingGrid.from_video_info(info, fps=components.sampling_fps)
        detector = KeyFrameDetector(self._selector, info)
        collector = TrackCollector(info, grid.compute_source_scale(info))
        parameters = replace(
            select_tracking_parameters(self._selector), confirmation_s=0, fills_gaps=False
        )
        detected = detector.detect_people(self._read_intervals(frames, grid, info.fps))
        tracked = map(collector.add_interval, build_tracks(detected, parameters))
        tracked_intervals = self._score_intervals(
            add_appearance(tracked, components), collector, on_interval
        )
        for clips, features in embed_windows(tracked_intervals, components, settings):
            collector.add_embeddings(clips, features)
            if detector.warning and not self._has_warned:
                logger.warning("%s", detector.warning)
                self._has_warned = True

    def _read_intervals(
        self, frames: Iterable[Frame], grid: SamplingGrid, fps: float
    ) -> Iterator[KeyFrameInterval]:
        components = self._components
        sampled = sample_frames(frames, grid, components.adapts_resolution)
        # The default solver has one CPU thread, and so reads no frames ahead.
        sampled = compute_flow(sampled, self._settings.flow)
        sampled = detect_shots(sampled, SHOT_LOOKAHEAD_S)
        if components.actor_detector and self._settings.people.motion:
            sampled = add_nearby_flows(sampled)
        return split_into_intervals(sampled, components.compute_key_frame_stride(fps / grid.step))

    def _score_intervals(
        self,
        intervals: Iterable[TrackedInterval],
        collector: TrackCollector,
        on_interval: Callable[[ScoredInterval], None],
    ) -> Iterator[TrackedInterval]:
        """Yield each interval, and score it once the consumer has embedded its windows."""
        history = collector.take_embeddings()
        for tracked in intervals:
            yield tracked
            interval = tracked.interval
            if interval.has_successor and not interval.has_predecessor:
                continue  # A shot's first window ends with its second interval.
            last_frame, last_time_s, _ = interval.exclusive_frames[-1].source_timestamps[-1]
            history = _merge_embeddings(
                history, collector.take_embeddings(), last_time_s - EMBEDDING_HISTORY_S
            )
            detections = score_tracks(
                collector.take_tracks(), history, self._components, self._labels,
                self._settings.people,
            )  # fmt: skip
            is_shot_over = not interval.has_successor
            on_interval(ScoredInterval(detections, last_frame, last_time_s, is_shot_over))


def _merge_embeddings(history: Embeddings, new: Embeddings, min_stop_s: float) -> Embeddings:
    """Return the rows of `history` that stop after `min_stop_s`, and all rows of `new`."""
    tables = [table for table in (history, new) if len(table)] or [new]
    columns = {
        field.name: np.concatenate([getattr(table, field.name) for table in tables])
        for field in fields(Embeddings)
    }
    is_kept = columns["stop_s"] > min_stop_s
    is_kept[len(history) :] = True
    rows = np.flatnonzero(is_kept)[np.argsort(columns["actor_ids"][is_kept], kind="stable")]
    return Embeddings(**{name: column[rows] for name, column in columns.items()})
