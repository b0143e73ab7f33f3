"""What tells a track's person from the others on a key frame, beside the overlap of the boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ojla import box_iou
from ojla.tube import compute_paired_iou
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame
from tubeflow.tasks.tracking.colour_histogram import compute_colour_histogram, mix_colour_bands
from tubeflow.tasks.tracking.person_detection import Boxes, PersonDetection
from tubeflow.tasks.tracking.track_types import TrackingParameters

#: The overlap plus affinity that a match needs.
MIN_SIMILARITY = 0.2
#: The confidence of a stand-in for a missed detection.
STAND_IN_SCORE = 0.5
# The colours' Bhattacharyya coefficient that counts neither for nor against a match, and the
# weight of the absolute log ratio of the boxes' heights.
_NEUTRAL_COLOUR_SIMILARITY = 0.9
_HEIGHT_WEIGHT = 0.3
# A track and a box without rivals are compared within this margin, time and similarity of colours.
_RIVAL_MARGIN = 0.6
_MAX_UNRIVALLED_GAP_S = 1.5
_MIN_UNRIVALLED_SIMILARITY = 0.7
_MAX_SPARSE_TRACK_COUNT = 4
# A stand-in needs this much of its box in the image, and no detection that overlaps it by more.
_MIN_STAND_IN_VISIBILITY = 0.8
_MAX_STAND_IN_IOU = 0.1


@dataclass(eq=False)
class TrackState:
    """What is known of a live track on the latest key frame."""

    detection: PersonDetection
    #: The predicted box.
    box: Boxes
    #: The running mean of its detections' colours.
    colours: NDArray[np.float32]
    #: The time and the number of misses since `detection`.
    elapsed_s: float = 0.0
    miss_count: int = 0
    #: The time for which the track has had only stand-ins.
    coasting_s: float = 0.0
    is_confirmed: bool = False


def compute_affinities(
    tracks: Sequence[TrackState], people: list[PersonDetection], parameters: TrackingParameters
) -> NDArray[np.float64]:
    """Return what OJLA adds to the overlap of each track (row) and person (column)."""
    track_boxes = np.array([track.box for track in tracks])[:, None]
    boxes = np.array([person.box for person in people])

    def compute_grown_iou(margin: NDArray | float) -> NDArray[np.float64]:
        return compute_paired_iou(_grow_boxes(track_boxes, margin), _grow_boxes(boxes, margin))

    elapsed_s = np.array([[track.elapsed_s] for track in tracks])
    iou, grown_iou = (
        compute_grown_iou(0),
        compute_grown_iou(parameters.margin * (1 + elapsed_s[:, None])),
    )
    track_colours = np.array([track.colours / np.linalg.norm(track.colours) for track in tracks])
    colours = np.array([person.colours for person in people])
    heights = [np.maximum(x[..., 3] - x[..., 1], 1) for x in (track_boxes, boxes)]
    similarity = (
        grown_iou
        + parameters.colour_weight * (track_colours @ colours.T - _NEUTRAL_COLOUR_SIMILARITY)
        - _HEIGHT_WEIGHT * abs(np.log(heights[0] / heights[1]))
    )
    similarity[grown_iou == 0] = -1

    # A fall changes a box's shape and the order of its colours. So a pair stays a candidate if the
    # box is where the track was expected, or if neither has a rival in a sparse scene.
    is_expected = (iou > 0.5) & [[not track.miss_count] for track in tracks]
    is_near = (compute_grown_iou(_RIVAL_MARGIN) > 0) & (elapsed_s <= _MAX_UNRIVALLED_GAP_S)
    rivals = is_near & [[track.is_confirmed] for track in tracks]
    rivals &= [person.confidence >= parameters.start_score for person in people]
    has_rival = rivals.sum(0) + rivals.sum(1, keepdims=True) - 2 * rivals > 0
    mixed_similarity = mix_colour_bands(track_colours) @ mix_colour_bands(colours).T
    is_alone = is_near & ~has_rival & (mixed_similarity >= _MIN_UNRIVALLED_SIMILARITY)
    is_alone &= sum(track.is_confirmed for track in tracks) <= _MAX_SPARSE_TRACK_COUNT
    floor = MIN_SIMILARITY * (1.5 + grown_iou)
    return np.where(is_expected | is_alone, np.maximum(similarity, floor), similarity) - iou


def find_missed_people(
    tracks: Sequence[TrackState],
    frame: SampledFrame,
    people: list[PersonDetection],
    parameters: TrackingParameters,
) -> list[PersonDetection]:
    """Return stand-ins for the tracks whose colours are where they should be, but not in `people`.

    The detector often misses a person who lies on the floor or is seen from above.
    """
    boxes, stand_ins = np.reshape([person.box for person in people], (-1, 4)), []
    limits = np.tile(frame.rgb.shape[1::-1], 2)
    for track in tracks:
        if (
            track.is_confirmed
            and track.coasting_s + track.elapsed_s <= parameters.max_coasting_s
            and box_iou(track.box, boxes).max(initial=0) <= _MAX_STAND_IN_IOU
            and box_iou(track.box, track.box.clip(0, limits)).item() >= _MIN_STAND_IN_VISIBILITY
            and compute_colour_histogram(frame.rgb, track.box) @ track.detection.colours
            >= _NEUTRAL_COLOUR_SIMILARITY
        ):
            person = PersonDetection(frame.index, track.box, STAND_IN_SCORE)
            person.image, person.colours = frame.rgb, track.detection.colours
            stand_ins.append(person)
    return stand_ins


def _grow_boxes(boxes: Boxes, margin: NDArray | float) -> Boxes:
    size = np.sqrt((boxes[..., 2:] - boxes[..., :2]).prod(-1, keepdims=True))
    return boxes + margin * size / 2 * np.array([-1, -1, 1, 1], np.float32)
