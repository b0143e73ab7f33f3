"""The parameters of tracking, and the pieces of tracks that it yields."""

from dataclasses import dataclass
from typing import NamedTuple

from tubeflow.tasks.preprocessing.frame_sampling import KeyFrameInterval
from tubeflow.tasks.tracking.person_detection import Boxes, PersonDetection, PersonSelector


@dataclass(frozen=True, kw_only=True)
class TrackingParameters:
    """How detections become tracks. The defaults keep every detection."""

    #: The detector's score above which an unmatched box starts a track.
    start_score: float = 0.0
    #: A track is kept once the log odds of its detections, less those of `start_score`, add up to
    #: this. A miss counts -1. Its part before the last `confirmation_s` seconds is lost.
    min_evidence: float = 0.0
    confirmation_s: float = 0.0
    #: A track ends after this long without a detection.
    timeout_s: float = 1.5
    #: How far a track goes on from its first and last detection toward the nearest miss.
    extension: float = 1.0
    #: The weight of the predicted box in its average with the detected box.
    smoothing: float = 0.0
    #: Boxes are compared after growing by this fraction of their size, and by as much again for
    #: each second since the track's last detection.
    margin: float = 0.3
    colour_weight: float = 0.5
    #: For this long after a detection, a missed person is present while their colours stay there.
    max_coasting_s: float = 0.0
    #: Whether output waits for a missed track. If not, a track has no boxes while it is missed.
    fills_gaps: bool = True


#: For the person detector alone, whose doubtful boxes no actor detector scores down.
DEPENDABLE_TRACKS = TrackingParameters(
    start_score=0.95, min_evidence=4, confirmation_s=2.5, timeout_s=2.5, extension=0.5,
    smoothing=0.25, colour_weight=2, max_coasting_s=600,
)  # fmt: skip
#: Actors are few, often too small and fast for the flow, and missed when their action is over.
ACTOR_TRACKS = TrackingParameters(timeout_s=3, extension=0.5, margin=1.5)


def select_tracking_parameters(selector: PersonSelector) -> TrackingParameters:
    """Return the parameters that suit the source of the boxes."""
    if selector.box_source == "single-shot":
        return ACTOR_TRACKS
    if selector.is_person_detector_alone:
        return DEPENDABLE_TRACKS
    return TrackingParameters(extension=0.0 if selector.box_source == "parts" else 1.0)


class TrackSegment(NamedTuple):
    """One track during one key-frame interval."""

    actor_id: int
    #: The detections on the interval's two key frames, or None where the person was missed.
    start: PersonDetection | None
    end: PersonDetection | None
    #: (frame_count, 4): a box on each frame of the interval.
    boxes: Boxes
    #: The frames that belong to the track.
    reported_frames: slice

    @property
    def people(self) -> list[PersonDetection]:
        """Those of `start` and `end` that exist."""
        return [person for person in (self.start, self.end) if person]


class TrackedInterval(NamedTuple):
    """A key-frame interval, and every track that passes through it, in order of `actor_id`."""

    interval: KeyFrameInterval
    segments: list[TrackSegment]
