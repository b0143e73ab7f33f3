"""Tracks from a user's person boxes, which replace the person detector and the tracker."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

import ojla
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.storage.formats.person_boxes import PersonBoxes
from tubeflow.storage.store.track_tables import Tracks
from tubeflow.storage.video import VideoInfo
from tubeflow.tasks.preprocessing.frame_sampling import KeyFrameInterval, SampledFrame, SamplingGrid
from tubeflow.tasks.preprocessing.part_propagation import propagate_parts
from tubeflow.tasks.tracking.detector_resolution import ResolutionSchedule
from tubeflow.tasks.tracking.person_detection import Boxes, PersonDetection
from tubeflow.tasks.tracking.track_types import TrackedInterval, TrackSegment

#: The longest time between two boxes of a person that is interpolated.
MAX_GAP_S = 1.5
# Crops and pose descriptors need a box of at least this side, in sampled pixels.
_MIN_BOX_SIDE = 2
# Every box either continues a track or starts one.
_ASSOCIATION_OPTIONS = ojla.Options(
    labels="one", no_action_weight=0, start_iou=None, patience_s=MAX_GAP_S
)


def assign_actor_ids(people: PersonBoxes, fps: float) -> NDArray[np.int32]:
    """Associate untracked boxes with OJLA, and return each box's ID.

    The boxes may be on every n-th frame only.
    """
    actor_ids = np.full(len(people), -1, np.int32)
    frames, starts, counts = np.unique(people.frames, return_index=True, return_counts=True)
    gaps = np.diff(frames, prepend=frames[:1])
    step = np.median(gaps[1:]) if len(frames) > 1 else 1
    linker = ojla.Linker(_ASSOCIATION_OPTIONS, fps=fps / step)
    for gap, start, count in zip(gaps, starts, counts, strict=True):
        if gap > _compute_max_gap(fps):
            linker.cut()
        else:
            for _ in range(round(gap / step) - 1):
                linker.update([], [])
        boxes = people.boxes[start : start + count]
        for live in linker.update(boxes, np.ones((count, 1)), np.zeros(count)):
            if live.detection >= 0:
                actor_ids[start + live.detection] = live.actor_id
        linker.take()
    return actor_ids


def interpolate_gaps(people: PersonBoxes, fps: float) -> PersonBoxes:
    """Add a box on each frame between two of an actor's boxes at most `MAX_GAP_S` apart."""
    people = _select_rows(people, np.argsort(np.asarray(people.actor_ids), kind="stable"))
    assert people.actor_ids is not None
    gaps = np.diff(people.frames, append=people.frames[-1:])
    is_continued = np.diff(people.actor_ids, append=-1) == 0
    counts = np.where(is_continued & (gaps <= _compute_max_gap(fps)), gaps, 1)
    rows = np.repeat(np.arange(len(people)), counts)
    offsets = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
    weights, next_rows = (offsets / counts[rows]).astype(np.float32), rows + (offsets > 0)
    filled = PersonBoxes(
        (people.frames[rows] + offsets).astype(np.int32),
        people.boxes[rows] + weights[:, None] * (people.boxes[next_rows] - people.boxes[rows]),
        people.scores[rows] + weights * (people.scores[next_rows] - people.scores[rows]),
        people.actor_ids[rows],
    )
    return _select_rows(filled, np.argsort(filled.frames, kind="stable"))


class TrackImporter:
    """Puts one video's imported boxes on its key-frame intervals, and sets every frame's `parts`.

    Args:
        people: The boxes. Those with no area in the image are dropped.
        components: Provides the segmenter.
        info: The video's size and frame rate.
        grid: The size of the sampled frames.
        min_confidence: The minimum score of a box without an ID.
    """

    def __init__(
        self,
        people: PersonBoxes,
        components: PipelineComponents,
        info: VideoInfo,
        grid: SamplingGrid,
        min_confidence: float,
    ) -> None:
        self._components, self._info = components, info
        self._size, self._scale = (grid.width, grid.height), grid.compute_source_scale(info)
        clipped = people.boxes.clip(0, (info.width, info.height) * 2)
        is_visible = (clipped[:, 2:] > clipped[:, :2]).all(1)
        self._invisible_count = int((~is_visible).sum())
        people = _select_rows(people, is_visible)
        self._imported_frames = people.frames
        #: For boxes without IDs: the final ID of each (linker's ID, shot).
        self._shot_actor_ids: dict[tuple[int, int], int] | None = None
        if people.actor_ids is None:
            people = _select_rows(people, people.scores >= min_confidence)
            people = replace(people, actor_ids=assign_actor_ids(people, info.fps))
            self._shot_actor_ids = {}
        self._people = interpolate_gaps(people, info.fps)
        self._actor_ids = np.array(self._people.actor_ids)
        #: The (start_s, stop_s, shot) of each source frame so far.
        self._frame_rows: list[NDArray[np.float64]] = []
        self._frame_count = 0

    @property
    def warning(self) -> str | None:
        """Counts the boxes that do not fit the video, once it has been read."""
        late_count = int((self._imported_frames >= self._frame_count).sum())
        if not (late_count or self._invisible_count):
            return None
        return (
            f"Imported person boxes were ignored: {late_count:,} after the last frame "
            f"({self._frame_count - 1}), {self._invisible_count:,} with no area in the image."
        )

    def build_tracks(self, intervals: Iterable[KeyFrameInterval]) -> Iterator[TrackedInterval]:
        """Yield each interval with its tracks. No person detector runs."""
        for interval in intervals:
            if not interval.has_predecessor:
                schedule = ResolutionSchedule(self._info, self._size)
                people_by_frame: dict[int, dict[int, PersonDetection]] = {}
            for frame in interval.new_key_frames:
                people_by_frame = dict(list(people_by_frame.items())[-1:])
                people_by_frame[frame.index] = self._process_key_frame(frame, schedule)
            propagate_parts(interval.frames, len(interval.frames) > 1)
            for frame in interval.frames:
                frame.source = None
            yield TrackedInterval(interval, self._build_segments(interval, people_by_frame))
            rows = [
                (start_s, stop_s, frame.shot)
                for frame in interval.exclusive_frames
                for _, start_s, stop_s in frame.source_timestamps
            ]
            self._frame_rows.append(np.array(rows))
            self._frame_count += len(rows)

    def take_tracks(self) -> Tracks:
        """Return the imported and the interpolated boxes within the video, in source pixels."""
        people = self._people
        rows = np.flatnonzero(people.frames < self._frame_count)
        rows = rows[np.argsort(self._actor_ids[rows], kind="stable")]
        start_s, stop_s, shots = np.concatenate(self._frame_rows)[people.frames[rows]].T
        return Tracks(
            self._actor_ids[rows], people.frames[rows], people.boxes[rows], people.scores[rows],
            start_s, stop_s, shots.astype(np.int32),
        )  # fmt: skip

    def _process_key_frame(
        self, frame: SampledFrame, schedule: ResolutionSchedule
    ) -> dict[int, PersonDetection]:
        """Segment a key frame, and return its people by ID."""
        people = {
            actor_id: self._create_person(frame, rows[0])
            for actor_id, rows in self._group_rows([frame]).items()
        }
        image = frame.rgb
        if frame.source:
            schedule.record_people([replace(x, confidence=1.0) for x in people.values()])
            size = schedule.choose_size(frame.start_s, was_still=False)
            image = frame.rgb if size == self._size else frame.source.to_rgb(size)
        frame.parts = self._components.run_networks([image], output_size=self._size)[0].parts
        for person in people.values():
            person.image, person.image_scale = image, image.shape[1] / self._size[0]
        return people

    def _build_segments(
        self, interval: KeyFrameInterval, people_by_frame: dict[int, dict[int, PersonDetection]]
    ) -> list[TrackSegment]:
        frames, segments = interval.frames, []
        frame_indices = [frame.index for frame in frames]
        for actor_id, rows in self._group_rows(frames).items():
            known_frames = self._people.frames[rows]
            columns = self._people.boxes[rows].T
            boxes = np.stack([np.interp(frame_indices, known_frames, x) for x in columns], 1)
            first, last = np.searchsorted(frame_indices, known_frames[[0, -1]], "right") - 1
            start, end = (people_by_frame[frames[x].index].get(actor_id) for x in (0, -1))
            if not (start or end):  # The track lies between the key frames.
                start = self._create_person(frames[first], rows[0])
            segment = TrackSegment(
                actor_id, start, end if len(frames) > 1 else None, self._scale_boxes(boxes),
                slice(first, last + 1),
            )  # fmt: skip
            segments.append(segment)
        return segments

    def _group_rows(self, frames: list[SampledFrame]) -> dict[int, NDArray[np.intp]]:
        """Return the rows on consecutive frames of one shot, by ascending final ID."""
        limits = frames[0].index, frames[-1].source_timestamps[-1][0] + 1
        rows = np.arange(*np.searchsorted(self._people.frames, np.array(limits, np.int32)))
        assert self._people.actor_ids is not None
        imported_ids, groups = self._people.actor_ids[rows], {}
        for imported_id in np.unique(imported_ids).tolist():
            actor_id, shot_ids = imported_id, self._shot_actor_ids
            if shot_ids is not None:
                actor_id = shot_ids.setdefault((imported_id, frames[0].shot), len(shot_ids))
            groups[actor_id] = rows[imported_ids == imported_id]
            self._actor_ids[groups[actor_id]] = actor_id
        return dict(sorted(groups.items()))

    def _create_person(self, frame: SampledFrame, row: int) -> PersonDetection:
        box = self._scale_boxes(self._people.boxes[[row]])[0]
        person = PersonDetection(frame.index, box, float(self._people.scores[row]))
        person.image = frame.rgb
        return person

    def _scale_boxes(self, boxes: NDArray) -> Boxes:
        """Convert boxes to sampled pixels, within the image and of at least `_MIN_BOX_SIDE`."""
        boxes, size = boxes / self._scale, np.array(self._size)
        top_left = boxes[:, :2].clip(0, (size - _MIN_BOX_SIDE).clip(0))
        bottom_right = boxes[:, 2:].clip(top_left + _MIN_BOX_SIDE, size)
        return np.hstack([top_left, bottom_right]).astype(np.float32)


def _compute_max_gap(fps: float) -> int:
    return max(round(MAX_GAP_S * fps), 1)


def _select_rows(people: PersonBoxes, rows: NDArray) -> PersonBoxes:
    actor_ids = None if people.actor_ids is None else people.actor_ids[rows]
    return PersonBoxes(people.frames[rows], people.boxes[rows], people.scores[rows], actor_ids)
