"""Sliding windows of two key-frame intervals, and each track's part in them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame
from tubeflow.tasks.tracking.person_detection import Boxes, PersonDetection
from tubeflow.tasks.tracking.track_types import TrackedInterval, TrackSegment


class TrackWindow(NamedTuple):
    """One person in one window."""

    actor_id: int
    #: Their detections on the window's key frames.
    people: list[PersonDetection]
    #: A box on every frame of the window. Beyond the track's ends, its nearest box is repeated.
    boxes: Boxes
    #: The indices of the window's frames that belong to the track.
    frame_range: range


class WindowClip(NamedTuple):
    """A feature extractor's input for one person, and the frames that its scores apply to."""

    actor_id: int
    clip: Any
    first_frame: SampledFrame
    last_frame: SampledFrame
    #: The detection nearest to the middle of those frames.
    person: PersonDetection


@dataclass(frozen=True)
class Window:
    """Two consecutive intervals, or the only interval of a short shot."""

    intervals: list[TrackedInterval]

    @cached_property
    def frames(self) -> list[SampledFrame]:
        """The frames from the first key frame to the last, inclusive."""
        first, *others = (tracked.interval.frames for tracked in self.intervals)
        return first + [frame for frames in others for frame in frames[1:]]

    @cached_property
    def tracks(self) -> list[TrackWindow]:
        """The tracks that have a detection in the window."""
        segments: dict[int, list[tuple[int, TrackSegment]]] = defaultdict(list)
        offset = 0
        for tracked in self.intervals:
            for segment in tracked.segments:
                segments[segment.actor_id].append((offset, segment))
            offset += len(tracked.interval.frames) - 1
        tracks = (self._join_segments(key, pieces) for key, pieces in segments.items())
        return [track for track in tracks if track.people]

    def label_clip(self, track: TrackWindow, clip: Any) -> WindowClip:
        """Attach a track's extent in the window to its clip."""
        first, last = (self.frames[track.frame_range[index]] for index in (0, -1))
        person = min(track.people, key=lambda x: abs(2 * x.frame_index - first.index - last.index))
        return WindowClip(track.actor_id, clip, first, last, person)

    def _join_segments(self, actor_id: int, pieces: list[tuple[int, TrackSegment]]) -> TrackWindow:
        (start, first), (last_offset, last) = pieces[0], pieces[-1]
        people = dict.fromkeys(person for _, segment in pieces for person in segment.people)
        boxes = np.concatenate([first.boxes, *(segment.boxes[1:] for _, segment in pieces[1:])])
        boxes = np.pad(boxes, ((start, len(self.frames) - start - len(boxes)), (0, 0)), "edge")
        frame_range = range(
            start + range(len(first.boxes))[first.reported_frames].start,
            last_offset + range(len(last.boxes))[last.reported_frames].stop,
        )
        return TrackWindow(actor_id, list(people), boxes, frame_range)


def slide_windows(intervals: Iterable[TrackedInterval]) -> Iterator[Window]:
    """Yield the windows of each shot, at a stride of one interval."""
    previous: list[TrackedInterval] = []
    for tracked in intervals:
        if previous or not tracked.interval.has_successor:
            yield Window([*previous, tracked])
        previous = [tracked] if tracked.interval.has_successor else []
