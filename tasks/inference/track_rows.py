"""Collects the rows of a video's tables `tracks` and `embeddings` as the pipeline yields them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tubeflow.networks.classification.embedding_layout import DETECTOR_SCORE_COUNT
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.storage.video import VideoInfo
from tubeflow.tasks.inference.windows import WindowClip
from tubeflow.tasks.tracking.person_detection import Boxes, PersonDetection
from tubeflow.tasks.tracking.track_types import TrackedInterval

_MAX_FLOAT16 = 65_000


class TrackCollector:
    """Converts segments and clips to rows for each source frame, in source pixels.

    Args:
        info: The video's size.
        scale: The factors (4,) from sampled to source pixels.
    """

    def __init__(self, info: VideoInfo, scale: Boxes) -> None:
        self._size, self._scale = np.array([info.width, info.height]), scale
        self._latest_people: dict[int, PersonDetection] = {}
        self._track_rows: list[NDArray[np.float64]] = []
        self._window_rows: list[tuple[float, ...]] = []
        self._vectors: list[NDArray[np.float16]] = []

    def add_interval(self, tracked: TrackedInterval) -> TrackedInterval:
        """Add the rows of an interval's tracks, and return the interval."""
        interval, rows, latest_people = tracked.interval, [], {}
        frame_indices = [frame.index for frame in interval.frames]
        for segment in tracked.segments:
            people = segment.people or [self._latest_people[segment.actor_id]]
            latest_people[segment.actor_id] = people[-1]
            frames = interval.exclusive_frames[segment.reported_frames]
            if not frames:
                continue
            times = np.array([row for frame in frames for row in frame.source_timestamps])
            values = np.array([[*person.box_offset, person.confidence] for person in people])
            values = _interpolate_rows(times[:, 0], [x.frame_index for x in people], values)
            values[:, :4] += _interpolate_rows(times[:, 0], frame_indices, segment.boxes)
            constants = np.tile([segment.actor_id, frames[0].shot], (len(times), 1))
            rows.append(np.hstack([constants, times, values]))
        self._latest_people = latest_people
        if rows:
            self._track_rows.append(np.concatenate(rows))
        return tracked

    def add_embeddings(self, clips: Sequence[WindowClip], features: NDArray[np.float32]) -> None:
        """Add a row for each clip, given the feature extractor's output for it."""
        for actor_id, _, first_frame, last_frame, _ in clips:
            (start, start_s, _), (last, _, stop_s) = (
                first_frame.source_timestamps[0], last_frame.source_timestamps[-1],
            )  # fmt: skip
            self._window_rows.append((actor_id, start, last + 1, start_s, stop_s))
        scores = [(clip.person.actor_score, clip.person.person_score) for clip in clips]
        features = features.clip(-_MAX_FLOAT16, _MAX_FLOAT16)
        vectors = np.hstack([np.reshape(scores, (-1, DETECTOR_SCORE_COUNT)), features])
        self._vectors.append(vectors.astype(np.float16))

    def take_tracks(self) -> Tracks:
        """Return the rows since the last call, without boxes that lie outside the image."""
        rows, self._track_rows = np.concatenate(self._track_rows or [np.empty((0, 10))]), []
        boxes = (rows[:, 5:9] * self._scale).clip(0, np.tile(self._size, 2)).astype(np.float32)
        visible = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
        order = visible[np.argsort(rows[visible, 0], kind="stable")]
        actor_ids, shots, frames = (rows[order, column].astype(np.int32) for column in range(3))
        scores = rows[order, 9].astype(np.float32)
        return Tracks(
            actor_ids, frames, boxes[order], scores, rows[order, 3], rows[order, 4], shots
        )

    def take_embeddings(self) -> Embeddings:
        """Return the rows since the last call."""
        rows = np.reshape(self._window_rows, (-1, 5))
        vectors = np.concatenate(self._vectors or [np.empty((0, 0), np.float16)])
        self._window_rows, self._vectors = [], []
        order = np.argsort(rows[:, 0], kind="stable")
        actor_ids, starts, stops = (rows[order, column].astype(np.int32) for column in range(3))
        return Embeddings(actor_ids, starts, stops, rows[order, 3], rows[order, 4], vectors[order])


def _interpolate_rows(frames: NDArray, known_frames: list[int], values: NDArray) -> NDArray:
    return np.stack([np.interp(frames, known_frames, column) for column in values.T], 1)
