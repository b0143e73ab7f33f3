"""Joins the people on key frames into tracks, with a box on every sampled frame.

OJLA makes every assignment. This module supplies what the boxes alone do not tell it: where the
optical flow has moved each track, and how similar each detection's colours are.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.special import logit

import ojla
from tubeflow.tasks.preprocessing.frame_sampling import KeyFrameInterval
from tubeflow.tasks.tracking.box_propagation import measure_camera_motion, propagate_boxes
from tubeflow.tasks.tracking.key_frame_detection import DetectedInterval
from tubeflow.tasks.tracking.person_detection import Boxes, PersonDetection
from tubeflow.tasks.tracking.track_affinity import (
    MIN_SIMILARITY,
    STAND_IN_SCORE,
    TrackState,
    compute_affinities,
    find_missed_people,
)
from tubeflow.tasks.tracking.track_types import TrackedInterval, TrackingParameters, TrackSegment

# The rate at which a track's colours follow its detections, and the memory of its velocity.
_COLOUR_RATE = 0.3
_VELOCITY_MEMORY_S = 0.8
# The size of a box, in sampled pixels, at which the flow and the velocity count equally.
_FLOW_BALANCE_SIZE = 30
# The most that one detection adds to a track's evidence, as a fraction of `min_evidence`.
_MAX_EVIDENCE_FRACTION = 0.6
_MIN_INTERVAL_S = 0.04


@dataclass(eq=False)
class _Track(TrackState):
    #: In pixels a second for each edge, without the camera's motion, measured over `measured_s`.
    velocity: Boxes = field(default_factory=lambda: np.zeros(4, np.float32))
    measured_s: float = 0.0
    #: The camera's motion, and the predicted path through each interval, since `detection`.
    camera_shift: Boxes = field(default_factory=lambda: np.zeros(4, np.float32))
    paths: list[tuple["_PendingInterval", Boxes]] = field(default_factory=list)
    evidence: float = 0.0
    actor_id: int | None = None


class _PendingInterval(NamedTuple):
    interval: KeyFrameInterval
    #: Whether the detectors skipped the interval's last frame.
    is_skipped: bool
    segments: list[tuple[_Track, TrackSegment]]


def build_tracks(
    detected_intervals: Iterable[DetectedInterval], parameters: TrackingParameters
) -> Iterator[TrackedInterval]:
    """Track people through each shot.

    Yields:
        Each interval, once no later detection can fill a gap in it or confirm a track in it.
        Actor ids count from 0 through the video.
    """
    actor_ids = count()
    for interval, people in detected_intervals:
        if not interval.has_predecessor:
            tracker = _ShotTracker(parameters, actor_ids)
            tracker.match_people(people[0] or [])
        if len(interval.frames) > 1:
            tracker.add_interval(interval, people[-1])
        else:
            tracker.add_single_frame(interval)
        yield from tracker.release_intervals(is_shot_over=not interval.has_successor)


class _ShotTracker:
    def __init__(self, parameters: TrackingParameters, actor_ids: Iterator[int]) -> None:
        self._parameters, self._actor_ids = parameters, actor_ids
        # One of the linker's frames, and of its seconds, is one detected key frame.
        options = ojla.Options(
            labels="one", fixed_fps=1, window_s=3, longest_s=100, no_action_weight=0,
            patience_s=parameters.timeout_s / _MIN_INTERVAL_S, start_score=parameters.start_score,
            start_iou=0.6, gate_iou=MIN_SIMILARITY, steady_iou=0, miss_cost=1.5,
            label_weight=0.3, precedence=0,
        )  # fmt: skip
        self._linker = ojla.Linker(options)
        self._tracks: dict[int, _Track] = {}
        # The linker's timeout counts key frames. These of its tracks have timed out in seconds.
        self._ended_keys: set[int] = set()
        self._pending: deque[_PendingInterval] = deque()
        #: The actors in the last released interval.
        self._released_ids: set[int] = set()

    def add_interval(
        self, interval: KeyFrameInterval, people: list[PersonDetection] | None
    ) -> None:
        """Move the tracks through an interval, and match them to the people at its end."""
        pending = _PendingInterval(interval, people is None, [])
        self._pending.append(pending)
        self._predict_paths(pending)
        if people is not None:
            tracks, frame = list(self._tracks.values()), interval.frames[-1]
            people = people + find_missed_people(tracks, frame, people, self._parameters)
            self._extend_backward(self.match_people(people))

    def add_single_frame(self, interval: KeyFrameInterval) -> None:
        """Add a shot that has one frame."""
        segments = [
            (track, TrackSegment(-1, track.detection, None, track.box[None], slice(None)))
            for track in self._tracks.values()
        ]
        self._pending.append(_PendingInterval(interval, False, segments))

    def match_people(self, people: list[PersonDetection]) -> list[_Track]:
        """Link one key frame, and return the tracks that start on it."""
        boxes = np.reshape([person.box for person in people], (-1, 4))
        affinities = {}
        if people and self._tracks:
            matrix = compute_affinities(list(self._tracks.values()), people, self._parameters)
            affinities = dict(zip(self._tracks, matrix, strict=True))
        live_tubes = self._linker.update(
            boxes,
            np.reshape([person.confidence for person in people], (-1, 1)),
            np.zeros(len(people)),
            predictions={key: track.box for key, track in self._tracks.items()},
            affinities=affinities | {key: np.full(len(people), -2.0) for key in self._ended_keys},
        )
        self._linker.take()
        previous_tracks, self._tracks, new_tracks = self._tracks, {}, []
        self._ended_keys &= {live.actor_id for live in live_tubes}
        for live in live_tubes:
            track = previous_tracks.get(live.actor_id)
            if live.detection >= 0:
                person = people[live.detection]
                if track:
                    self._extend_track(track, person)
                else:
                    new_tracks.append(track := _Track(person, person.box, person.colours))
            elif track is None or track.elapsed_s >= self._parameters.timeout_s:
                self._ended_keys.add(live.actor_id)
                continue
            else:
                track.miss_count += 1
            self._weigh_evidence(track)
            self._tracks[live.actor_id] = track
        for key in previous_tracks.keys() - self._tracks:
            self._extend_forward(previous_tracks[key])
        return new_tracks

    def release_intervals(self, is_shot_over: bool) -> Iterator[TrackedInterval]:
        """Yield the intervals that no later key frame can change."""
        parameters, pending = self._parameters, self._pending
        if is_shot_over:
            # A shot of one or two key frames has no room for the usual evidence.
            required = min(self._linker.frame * _MAX_EVIDENCE_FRACTION / 2, 1)
            for track in self._tracks.values():
                track.is_confirmed |= track.evidence >= required * parameters.min_evidence
                self._extend_forward(track)
        open_count = max((len(track.paths) for track in self._tracks.values()), default=0)
        open_count = open_count if parameters.fills_gaps else 0
        release_time_s = pending[-1].interval.frames[-1].start_s - parameters.confirmation_s
        while pending and (
            is_shot_over
            or (
                len(pending) > max(open_count, pending[-1].is_skipped)
                and pending[0].interval.frames[-1].start_s <= release_time_s
            )
        ):
            interval, _, candidates = pending.popleft()
            segments = []
            for track, segment in candidates:
                # A track that is confirmed late, or resumes, starts at a detection, not in a gap.
                if track.actor_id is None and track.is_confirmed and segment.people:
                    track.actor_id = next(self._actor_ids)
                if track.actor_id is not None and (
                    segment.people or track.actor_id in self._released_ids
                ):
                    segments.append(segment._replace(actor_id=track.actor_id))
            self._released_ids = {segment.actor_id for segment in segments}
            yield TrackedInterval(interval, sorted(segments, key=attrgetter("actor_id")))

    def _predict_paths(self, pending: _PendingInterval) -> None:
        if not self._tracks:
            return
        frames, tracks = pending.interval.frames, list(self._tracks.values())
        flows = [frame.flow for frame in frames[:-1]]
        times_s = np.array([frame.start_s - frames[0].start_s for frame in frames])[:, None]
        camera_shifts = np.tile(np.cumsum([[0, 0], *map(measure_camera_motion, flows)], 0), 2)
        flow_paths = propagate_boxes([track.box for track in tracks], flows, 1)
        for track, flow_path in zip(tracks, flow_paths, strict=True):
            path = track.box + camera_shifts + track.velocity * times_s.clip(max=1)
            if not track.miss_count:  # In the box of a hidden person, the flow is another's.
                size = np.sqrt((track.box[2:] - track.box[:2]).prod()) + 1e-6
                weight = size / (size + _FLOW_BALANCE_SIZE * min(track.measured_s, 1))
                path += weight * (flow_path - path)
            track.paths.append((pending, path.astype(np.float32)))
            track.box = track.paths[-1][1][-1]
            track.elapsed_s += times_s[-1, 0]
            track.camera_shift = track.camera_shift + camera_shifts[-1]

    def _weigh_evidence(self, track: _Track) -> None:
        parameters, change = self._parameters, -1.0
        if not track.miss_count:
            scores = np.clip([track.detection.confidence, parameters.start_score], 1e-3, 0.9999)
            change = min(
                -np.diff(logit(scores))[0], _MAX_EVIDENCE_FRACTION * parameters.min_evidence
            )
        track.evidence = max(track.evidence + change, 0)
        track.is_confirmed |= track.evidence >= parameters.min_evidence

    def _extend_track(self, track: _Track, person: PersonDetection) -> None:
        """Bend the predicted paths so that they end at the detection, and update the state."""
        smoothing = 0 if track.miss_count else self._parameters.smoothing
        box = person.box + np.float32(smoothing) * (track.box - person.box)
        step_count, step = sum(len(path) - 1 for _, path in track.paths), 0
        start: PersonDetection | None = track.detection
        for pending, path in track.paths:
            progress = (step + np.arange(len(path), dtype=np.float32)[:, None]) / step_count
            boxes = path + progress * (box - track.box)
            step += len(path) - 1
            end = person if step == step_count else _fill_skipped_frame(start, pending, boxes)
            pending.segments.append((track, TrackSegment(-1, start, end, boxes, slice(None))))
            start = end

        shift = box - track.paths[0][1][0] - track.camera_shift
        error = np.tile((shift[:2] + shift[2:]) / 2, 2) - track.velocity * track.elapsed_s
        is_stand_in = person.confidence == STAND_IN_SCORE
        track.coasting_s = track.coasting_s + track.elapsed_s if is_stand_in else 0.0
        track.measured_s += track.elapsed_s
        memory_s = max(min(track.measured_s, _VELOCITY_MEMORY_S), track.elapsed_s, 1e-3)
        track.velocity = track.velocity + error / memory_s
        track.colours = track.colours + _COLOUR_RATE * (person.colours - track.colours)
        track.detection, track.box, track.paths = person, box, []
        track.elapsed_s, track.camera_shift, track.miss_count = 0.0, np.zeros(4, np.float32), 0

    def _extend_forward(self, track: _Track) -> None:
        """End a track `extension` of the way from its last detection to the first miss."""
        paths = track.paths[: 1 + track.paths[0][0].is_skipped] if track.paths else []
        remaining = round(self._parameters.extension * sum(len(path) - 1 for _, path in paths))
        start: PersonDetection | None = track.detection
        for pending, path in paths:
            end = _fill_skipped_frame(start, pending, path)
            if remaining >= 0:
                segment = TrackSegment(-1, start, end, path, slice(remaining + 1))
                pending.segments.append((track, segment))
            start, remaining = end, remaining - (len(path) - 1)

    def _extend_backward(self, tracks: list[_Track]) -> None:
        """Start tracks `extension` of the way from their first detection back to the last miss."""
        intervals = [self._pending[-1]]
        if len(self._pending) > 1 and self._pending[-2].is_skipped:
            intervals.append(self._pending[-2])
        step_count = sum(len(pending.interval.frames) - 1 for pending in intervals)
        remaining = round(self._parameters.extension * step_count)
        people = [track.detection for track in tracks]
        for pending in intervals:
            frames = pending.interval.frames
            flows = [frame.flow for frame in frames[-2::-1]]
            paths = propagate_boxes([person.box for person in people], flows, -1)[:, ::-1]
            reported = slice(max(len(flows) - remaining, 0), None)
            starts = [
                person.move_to(frames[0].index, path[0])
                for person, path in zip(people, paths, strict=True)
            ]
            is_last = pending is intervals[-1]
            for track, start, end, path in zip(tracks, starts, people, paths, strict=True):
                if remaining > 0 or pending is intervals[0]:
                    segment = TrackSegment(-1, None if is_last else start, end, path, reported)
                    pending.segments.append((track, segment))
            people, remaining = starts, remaining - len(flows)


def _fill_skipped_frame(
    previous: PersonDetection | None, pending: _PendingInterval, boxes: Boxes
) -> PersonDetection | None:
    """Stand in for a detection at an interval's end, if the detectors skipped that key frame."""
    if previous is None or not pending.is_skipped:
        return None
    return previous.move_to(pending.interval.frames[-1].index, boxes[-1])
