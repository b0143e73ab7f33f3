"""The people on a key frame, from the person detector, the actor detector or the part map."""

from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ojla import box_iou
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.options import PeopleOptions
from tubeflow.networks.protocols import DensePredictions, KeyFrameOutputs
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame
from tubeflow.tasks.tracking.box_fusion import fuse_dense_boxes, propose_actor_boxes
from tubeflow.tasks.tracking.part_map_boxes import compute_part_map_boxes
from tubeflow.tasks.tracking.person_rescoring import rescore_people

Boxes = NDArray[np.float32]

_SUPPRESSION_IOU = 0.55
_ACTOR_MATCH_IOU = 0.2
# The weight of the actor detector's box in its average with the person detector's.
_ACTOR_BOX_WEIGHT = 0.45
# A candidate that the actor detector confirms needs only this fraction of `min_confidence`.
_CONFIRMED_CONFIDENCE_FRACTION = 0.1


@dataclass(eq=False)
class PersonDetection:
    """One person on one key frame."""

    frame_index: int
    box: Boxes
    #: The score of the detector that produced the box.
    confidence: float
    #: The person detector's embedding, if that detector produced the box.
    query_embedding: NDArray[np.float32] | None = None
    #: The actor detector's probability that the person performs a trained action.
    actor_score: float = 1.0
    #: Added to `box` in the output, to follow the training set's box convention.
    box_offset: Boxes = field(default_factory=lambda: np.zeros(4, np.float32))
    #: The probability that this is a person, from either detector.
    person_score: float = field(init=False)
    #: The image embedding of the region around the box.
    appearance: NDArray[np.float32] = field(init=False)
    #: A unit vector that describes the colours within the box, for matching.
    colours: NDArray[np.float32] = field(init=False)
    #: The image that the detector was given, and its size relative to the box's coordinates.
    image: NDArray[np.uint8] = field(init=False)
    image_scale: float = 1.0
    #: On a key frame that the detectors skipped, the detection that this one was copied from.
    origin: "PersonDetection | None" = None

    def __post_init__(self) -> None:
        self.person_score = self.confidence

    def move_to(self, frame_index: int, box: Boxes) -> "PersonDetection":
        """Return a copy for a key frame that the detectors skipped."""
        moved = copy(self)
        moved.frame_index, moved.box, moved.origin = frame_index, box, self.origin or self
        vars(moved).pop("appearance", None)
        return moved

    @property
    def prominence(self) -> float:
        """The confidence times the square root of the box's area."""
        return self.confidence * float(np.sqrt((self.box[2:] - self.box[:2]).prod()))


@dataclass(frozen=True)
class PersonSelector:
    """Runs the detectors that `options.boxes` needs, and selects the people to score."""

    components: PipelineComponents
    options: PeopleOptions
    #: Do not refine person boxes with the actor detector, which overfits its training videos.
    unassisted: bool = False
    #: See `KeyFrameBatch.cache_directory`.
    cache_directory: Path | None = None

    @property
    def box_source(self) -> str:
        """`options.boxes`, or the nearest source that the model has."""
        if not self.components.person_detector:
            return "parts"
        if self.options.boxes == "single-shot" and not self.components.actor_detector:
            return "detr"
        return self.options.boxes

    @property
    def is_person_detector_alone(self) -> bool:
        """Whether boxes come from the person detector, with no actor detector in the model."""
        return self.box_source == "detr" and not self.components.actor_detector

    def run_networks(self, frame: SampledFrame, image: NDArray[np.uint8]) -> KeyFrameOutputs:
        """Return the input of `select_people`, given a key frame and its image at any size."""
        source = self.box_source
        needs_actors = source == "single-shot" or (source == "detr" and not self.unassisted)
        needs_actors &= self.components.actor_detector is not None
        needs_motion = needs_actors and self.options.motion
        return self.components.run_networks(
            [image],
            detect_people=source == "detr" or (source == "single-shot" and not self.unassisted),
            detect_actors=needs_actors,
            motions=[frame.compute_motion()] if needs_motion else None,
            cache_directory=self.cache_directory,
            output_size=(frame.rgb.shape[1], frame.rgb.shape[0]),
        )[0]

    def select_people(
        self, outputs: KeyFrameOutputs, frame: SampledFrame, image_scale: float = 1.0
    ) -> list[PersonDetection]:
        """Return the people to track, given the detector's image size relative to `frame`."""
        options, predictions, frame_index = self.options, outputs.dense_predictions, frame.index
        if self.box_source == "parts" or self.is_person_detector_alone:
            boxes, scores = (
                rescore_people(outputs.person_boxes, frame, image_scale)
                if outputs.person_boxes
                else compute_part_map_boxes(outputs.parts)
            )
            scored_boxes = zip(boxes, map(float, scores), strict=True)
            people = [PersonDetection(frame_index, *scored_box) for scored_box in scored_boxes]
            return self._select_prominent(people, min(outputs.parts.shape))
        if self.box_source == "detr":
            return self._select_candidates(outputs, frame_index, predictions)

        assert predictions
        proposals = propose_actor_boxes(predictions, options.min_actor, options.max_people)
        actors = [
            PersonDetection(frame_index, box, score, actor_score=score) for box, score in proposals
        ]
        # The actor detector knows only the trained actions, so text labels need one person more.
        for person in self._select_candidates(outputs, frame_index, None)[:1]:
            ious = [box_iou(person.box[None], actor.box[None]).item() for actor in actors]
            if max(ious, default=0) >= _ACTOR_MATCH_IOU:
                actors[int(np.argmax(ious))].person_score = person.person_score
            else:
                person.actor_score = 0
                actors.append(person)
        return actors

    def _select_candidates(
        self,
        outputs: KeyFrameOutputs,
        frame_index: int,
        predictions: DensePredictions[Boxes] | None,
    ) -> list[PersonDetection]:
        """Apply non-maximum suppression to the person detector's candidates.

        The actor detector's `predictions` refine the boxes, and confirm low-scoring candidates.
        """
        if outputs.person_boxes is None:
            return []
        boxes, scores, embeddings, offsets = outputs.person_boxes
        min_confidence = self.options.min_confidence
        min_score = min_confidence * (_CONFIRMED_CONFIDENCE_FRACTION if predictions else 1)
        people: list[PersonDetection] = []
        for index in sorted(np.flatnonzero(scores >= min_score), key=lambda index: -scores[index]):
            selected_boxes = np.reshape([person.box for person in people], (-1, 4))
            ious = box_iou(boxes[[index]], selected_boxes)
            if ious.max(initial=0) >= _SUPPRESSION_IOU:
                continue
            person = PersonDetection(
                frame_index, boxes[index], float(scores[index]), embeddings[index].copy()
            )
            if predictions:
                assert offsets is not None, "a model with an actor detector has a box head"
                self._refine_box(person, person.box + offsets[index], predictions)
                if person.confidence < min_confidence and not ious.any():
                    person.confidence = max(person.confidence, person.actor_score)
                    person.person_score = person.confidence
            if person.confidence >= min_confidence:
                people.append(person)
        return self._select_prominent(people, min(outputs.parts.shape))

    def _refine_box(
        self, person: PersonDetection, box: Boxes, predictions: DensePredictions[Boxes]
    ) -> None:
        fused_box, person.actor_score = fuse_dense_boxes(predictions, box)
        person.box_offset = box + _ACTOR_BOX_WEIGHT * (fused_box - box) - person.box

    def _select_prominent(
        self, people: list[PersonDetection], image_short_side: int
    ) -> list[PersonDetection]:
        def is_eligible(person: PersonDetection) -> bool:
            shorter, longer = sorted(person.box[2:] - person.box[:2])
            is_large = shorter >= 2 and longer >= self.options.min_size * image_short_side
            return is_large and person.confidence >= self.options.min_confidence

        ranked = sorted(filter(is_eligible, people), key=lambda person: -person.prominence)
        return ranked[: self.options.max_people]
