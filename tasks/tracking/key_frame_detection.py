"""Runs the detectors and the segmenter on the key frames where the image has changed enough."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tubeflow.storage.video import VideoInfo
from tubeflow.tasks.preprocessing.change_detection import measure_change, reduce_image
from tubeflow.tasks.preprocessing.frame_sampling import KeyFrameInterval, SampledFrame
from tubeflow.tasks.preprocessing.part_propagation import propagate_parts
from tubeflow.tasks.tracking.box_propagation import measure_box_drift, measure_fastest_motion
from tubeflow.tasks.tracking.colour_histogram import compute_colour_histogram
from tubeflow.tasks.tracking.detector_resolution import ResolutionSchedule
from tubeflow.tasks.tracking.person_detection import Boxes, PersonDetection, PersonSelector

# DETR has 100 queries for objects of every kind, and misses people well before they run out.
_MAX_PERSON_COUNT = 80
# An image is still if no block differs by this many grey levels from the last detected one.
_MAX_STILL_CHANGE = 7.0
_MAX_STILL_S = 10.0
# A key frame is skipped if it has this few people, who drift by at most this part of their size.
_MAX_SKIPPED_PERSON_COUNT = 4
_MAX_SKIPPED_DRIFT = 0.6
_MAX_SKIPPED_S = 0.35
# Nor may anything move by more sampled pixels than this: it may be a runner who enters.
_MAX_SKIPPED_MOTION = 28
_MIN_CONFIDENCE = 0.7


class DetectedInterval(NamedTuple):
    """A key-frame interval, and the people on each of its `new_key_frames`.

    None stands for a key frame that the detectors skipped. It is never at an end of a shot.
    """

    interval: KeyFrameInterval
    people: list[list[PersonDetection] | None]


class KeyFrameDetector:
    """Detects the people of one video, and sets every frame's `parts`.

    Args:
        selector: Runs the networks.
        info: The video's size, for a model that adapts its resolution.
        skips_key_frames: Whether to spare the networks where tracks can be interpolated.

    Attributes:
        warning: Says so, once a key frame has had more people than are tracked.
    """

    def __init__(
        self, selector: PersonSelector, info: VideoInfo | None = None, skips_key_frames: bool = True
    ) -> None:
        self._selector, self._info = selector, info
        self._skips_key_frames = skips_key_frames and selector.components.key_frame_interval_s > 0
        self._schedule: ResolutionSchedule | None = None
        self._was_still = False
        self.warning: str | None = None

    def detect_people(self, intervals: Iterable[KeyFrameInterval]) -> Iterator[DetectedInterval]:
        """Yield each interval with its people."""
        for interval in intervals:
            first, last = interval.frames[0], interval.frames[-1]
            people: list[list[PersonDetection] | None] = []
            if not interval.has_predecessor:
                self._schedule, self._was_still = None, False
                people.append(self._run_detectors(first))
            has_parts = False
            if last is not first:
                if self._is_still(last):
                    people.append([x.move_to(last.index, x.box) for x in self._people])
                    self._was_still = True
                elif self._can_skip(interval):
                    people.append(None)
                else:
                    people.append(self._run_detectors(last))
                    has_parts = True
            propagate_parts(interval.frames, has_parts)
            for frame in interval.frames:
                frame.source = None
            yield DetectedInterval(interval, people)

    def _is_still(self, frame: SampledFrame) -> bool:
        return (
            self._skips_key_frames
            and frame.start_s - self._frame.start_s < _MAX_STILL_S
            and measure_change(self._blocks, reduce_image(frame.rgb)) < _MAX_STILL_CHANGE
        )

    def _can_skip(self, interval: KeyFrameInterval) -> bool:
        frames, boxes = interval.frames, self._list_confident_boxes()
        flows = [frame.flow for frame in frames[:-1]]
        return (
            self._skips_key_frames
            and self._selector.components.interpolates_key_frames
            and interval.has_successor
            and frames[0] is self._frame
            and frames[-1].start_s - frames[0].start_s < _MAX_SKIPPED_S
            and len(boxes) <= _MAX_SKIPPED_PERSON_COUNT
            and sum(map(measure_fastest_motion, flows)) < _MAX_SKIPPED_MOTION
            and measure_box_drift(boxes, flows) < _MAX_SKIPPED_DRIFT
        )

    def _list_confident_boxes(self) -> list[Boxes]:
        return [person.box for person in self._people if person.confidence >= _MIN_CONFIDENCE]

    def _run_detectors(self, frame: SampledFrame) -> list[PersonDetection]:
        height, width, _ = frame.rgb.shape
        image = frame.rgb
        if frame.source and self._info:
            self._schedule = self._schedule or ResolutionSchedule(self._info, (width, height))
            size = self._schedule.choose_size(frame.start_s, self._was_still)
            image = frame.rgb if size == (width, height) else frame.source.to_rgb(size)
        outputs = self._selector.run_networks(frame, image)
        people = self._selector.select_people(outputs, frame, image.shape[1] / width)
        if self._schedule:
            self._schedule.record_people(people)
        for person in people:
            person.image, person.image_scale = image, image.shape[1] / width
            person.colours = compute_colour_histogram(image, person.box * person.image_scale)
        frame.parts = outputs.parts
        self._frame, self._blocks, self._people = frame, reduce_image(frame.rgb), people
        max_people = self._selector.options.max_people
        if len(people) >= max_people or len(self._list_confident_boxes()) >= _MAX_PERSON_COUNT:
            self.warning = self.warning or (
                f"Frame {frame.index} reaches the limit of {min(max_people, _MAX_PERSON_COUNT)} "
                "people at a time, so some may have no track."
            )
        self._was_still = False
        return people
