"""Corrects DETR's person scores with what it does not see: the crowd around a box, and motion."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from ojla import box_iou
from tubeflow.networks.protocols import PersonBoxes
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame
from tubeflow.tasks.tracking.box_propagation import measure_box_speeds, measure_camera_motion

_MIN_SCORE = 0.15
_SUPPRESSION_IOU = 0.55
_MAX_CONTAINMENT = 0.9
# DETR's scores fall in a crowd, though its boxes stay right. The log odds gain this much for each
# factor of e by which the boxes of about the same size outnumber _SPARSE_PERSON_COUNT.
_CROWD_GAIN = 2.3
_SPARSE_PERSON_COUNT = 3
_SAME_SIZE_LOG_RATIO = 0.4
# They also fall for unusual poses and views. Before a fixed camera, a box gains up to this much as
# its contents move by up to _FULL_MOTION of its size in one sampled frame.
_MOTION_GAIN = 2.5
_FULL_MOTION = 0.025
_MAX_CAMERA_MOTION = 0.3
# Each gain rises from none to full between these sizes of a box, in the detector's pixels.
_CROWD_GAIN_SIZES, _MOTION_GAIN_SIZES = (70, 110), (48, 80)


def rescore_people(
    candidates: PersonBoxes, frame: SampledFrame, image_scale: float
) -> tuple[NDArray[np.float32], NDArray[np.float64]]:
    """Suppress duplicate and partial boxes, and score the rest.

    Args:
        candidates: DETR's output, in sampled pixels.
        frame: Provides the flow.
        image_scale: The size of the detector's image relative to the sampled frame.

    Returns:
        Boxes (N, 4) and their probabilities (N,).
    """
    order = np.argsort(-candidates.scores, kind="stable")[: (candidates.scores >= _MIN_SCORE).sum()]
    boxes, scores = candidates.boxes[order], candidates.scores[order].astype(np.float64)
    ious, areas = box_iou(boxes, boxes), (boxes[:, 2:] - boxes[:, :2]).prod(1) + 1e-6
    # The shared area over the smaller box's: one is a part of the other, or spans several people.
    containment = ious / (1 + ious) * np.add.outer(areas, areas) / np.minimum.outer(areas, areas)
    suppresses = (ious >= _SUPPRESSION_IOU) | (
        containment * scores[:, None] > _MAX_CONTAINMENT * scores
    )
    selected: list[int] = []
    for index in range(len(boxes)):
        if not suppresses[selected, index].any():
            selected.append(index)
    boxes, scores = boxes[selected], scores[selected]

    sizes = (boxes[:, 2:] - boxes[:, :2]).max(1, initial=1e-3)
    peer_counts = (abs(np.log(sizes[:, None] / sizes)) < _SAME_SIZE_LOG_RATIO) @ scores
    gains = _CROWD_GAIN * np.log(np.maximum(peer_counts / _SPARSE_PERSON_COUNT, 1))
    gains *= np.interp(sizes * image_scale, _CROWD_GAIN_SIZES, (0, 1))
    if abs(measure_camera_motion(frame.flow)).max() < _MAX_CAMERA_MOTION:
        motion = measure_box_speeds(boxes, frame.flow) / _FULL_MOTION
        motion = motion.clip(max=1) * np.interp(sizes * image_scale, _MOTION_GAIN_SIZES, (0, 1))
        gains = np.maximum(gains, _MOTION_GAIN * motion)
    return boxes, expit(logit(scores.clip(max=0.9999)) + gains)
