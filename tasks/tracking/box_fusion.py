"""Actor boxes from the single-shot detector's dense predictions.

Section 4 of the OJLA paper takes the union of the appearance and motion detections, and averages
the boxes of one proposal by weight. Here a proposal is all cells, of either output, whose boxes
overlap. The weight of each edge is its predicted inverse variance.
"""

import numpy as np
from numpy.typing import NDArray

from ojla import box_iou
from tubeflow.networks.protocols import CELL_STRIDE, DensePredictions

Floats = NDArray[np.float32]
ScoredBox = tuple[Floats, float]

_FUSION_IOU = 0.5
_SUPPRESSION_IOU = 0.3


def fuse_dense_boxes(predictions: DensePredictions[Floats], box: Floats) -> ScoredBox:
    """Return the weighted mean of the predicted boxes that match `box`, and its actor score.

    Without any match, the result is `box` with a score of 0.
    """
    is_match = _find_cells_inside(predictions, box, CELL_STRIDE / 2)
    is_match = is_match & (_compute_cell_ious(predictions, box) > _FUSION_IOU)
    if not is_match.any():
        return box, 0.0
    precision: NDArray = predictions.spreads[is_match] ** -2
    fused_box = (precision * predictions.boxes[is_match]).sum(0) / precision.sum(0)
    return fused_box, float((predictions.scores * is_match).max((1, 2)).mean())


def propose_actor_boxes(
    predictions: DensePredictions[Floats], min_score: float, max_count: int
) -> list[ScoredBox]:
    """Select actor boxes by greedy non-maximum suppression.

    Args:
        predictions: The single-shot detector's scores and boxes for one key frame.
        min_score: The minimum fused score of a returned box, from 0 to 1.
        max_count: The maximum number of boxes to return.
    """
    remaining_scores = predictions.scores.copy()
    proposals: list[ScoredBox] = []
    while remaining_scores.max() >= min_score and len(proposals) < max_count:
        peak = np.unravel_index(remaining_scores.argmax(), remaining_scores.shape)
        box, score = fuse_dense_boxes(predictions, predictions.boxes[peak])
        is_overlapping = _compute_cell_ious(predictions, box) > _SUPPRESSION_IOU
        remaining_scores[_find_cells_inside(predictions, box, 0) | is_overlapping] = 0
        remaining_scores[peak] = 0
        if score >= min_score:
            proposals.append((box, score))
    return proposals


def _compute_cell_ious(predictions: DensePredictions[Floats], box: Floats) -> NDArray:
    return box_iou(box[None], predictions.boxes.reshape(-1, 4)).reshape(predictions.scores.shape)


def _find_cells_inside(
    predictions: DensePredictions[Floats], box: Floats, margin: float
) -> NDArray[np.bool_]:
    y, x = ((np.arange(count) + 0.5) * CELL_STRIDE for count in predictions.scores.shape[1:])
    left, top, right, bottom = box + margin * np.array([-1, -1, 1, 1])
    return ((top <= y) & (y <= bottom))[:, None] & (left <= x) & (x <= right)
