"""Conversion of a detector's class-specific boxes to the linker's input (section 4)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ojla.options import DUPLICATE_IOU
from ojla.tube import compute_paired_iou

_VOTE_EXPONENT = 2
"""A duplicate's weight in the merged box is its score to this power."""


class Boxes(NamedTuple):
    """One video's detections: frames (N,), boxes (N, 4), scores (N, C) and no_action (N,)."""

    frames: NDArray[np.int64]
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    no_action: NDArray[np.float32] | None = None


def fuse_boxes(boxes: ArrayLike, scores: ArrayLike) -> NDArray[np.float32]:
    """Average each proposal's class-specific boxes, weighted by their scores.

    Args:
        boxes: One box per proposal and class, (N, C, 4).
        scores: Class scores (N, C).

    Returns:
        One box per proposal, (N, 4).

    Raises:
        ValueError: If the shapes do not match.
    """
    boxes, scores = np.asarray(boxes, np.float64), np.asarray(scores, np.float64)
    if scores.ndim != 2 or boxes.shape != (*scores.shape, 4):
        raise ValueError(
            f"Expected boxes (N, C, 4) and scores (N, C), not {boxes.shape} and {scores.shape}."
        )
    proposal_indices = np.repeat(np.arange(len(scores)), scores.shape[1])
    return _average_boxes(proposal_indices, boxes.reshape(-1, 4), scores.ravel())


def fuse_classes(
    frames: ArrayLike,
    boxes: ArrayLike,
    labels: ArrayLike,
    scores: ArrayLike,
    classes: int,
    *,
    same_iou: float = 0.6,
) -> Boxes:
    """Cluster single-label detections into proposals with one score per class.

    In descending order of score, each box joins the proposal whose best box it overlaps most,
    among those on its frame without its label, or starts a new proposal. With several classes,
    a duplicate of a higher-scoring proposal is then merged into that proposal, and a proposal that
    overlaps one less than a duplicate does has its scores reduced.

    Args:
        frames: Frame numbers (N,).
        boxes: Corners (N, 4) as x1, y1, x2, y2.
        labels: Class indices (N,), from 0 to ``classes - 1``.
        scores: The score of each box's label, (N,).
        classes: The number of classes.
        same_iou: The minimum IoU at which a box joins a proposal.

    Returns:
        One row per proposal, sorted by frame.

    Raises:
        ValueError: If the shapes do not match or a label is out of range.
    """
    frames, labels = np.asarray(frames, np.int64), np.asarray(labels, np.int64)
    boxes, scores = np.asarray(boxes, np.float32), np.asarray(scores, np.float32)
    if boxes.shape[1:] != (4,) or not frames.shape == labels.shape == scores.shape == (len(boxes),):
        raise ValueError(
            "Expected frames (N,), boxes (N, 4), labels (N,) and scores (N,), "
            f"not {frames.shape}, {boxes.shape}, {labels.shape} and {scores.shape}."
        )
    if (is_invalid := (labels < 0) | (labels >= classes)).any():
        raise ValueError(f"labels must be from 0 to {classes - 1}, not {labels[is_invalid][0]}.")
    order = np.lexsort((labels, *boxes.T, -scores, frames))
    frames, boxes, labels, scores = frames[order], boxes[order], labels[order], scores[order]
    root_rows = np.arange(len(frames))  # The best row of each row's proposal.
    has_label = np.arange(classes) == labels[:, None]
    for rows, preceding_rows in _iterate_ranks(frames) if classes > 1 else ():
        iou = compute_paired_iou(boxes[rows, None], boxes[preceding_rows])
        is_root = root_rows[preceding_rows] == preceding_rows
        iou[~is_root | has_label[preceding_rows, labels[rows, None]]] = -1
        is_merged = iou.max(1) >= same_iou
        rows = rows[is_merged]
        root_rows[rows] = preceding_rows[is_merged, iou[is_merged].argmax(1)]
        has_label[root_rows[rows], labels[rows]] = True
    roots, proposal_indices = np.unique(root_rows, return_inverse=True)
    class_scores = np.zeros((len(roots), classes), np.float32)
    class_scores[proposal_indices, labels] = scores
    proposals = Boxes(frames[roots], _average_boxes(proposal_indices, boxes, scores), class_scores)
    return _merge_duplicates(proposals) if classes > 1 else proposals


def union(*streams: Boxes) -> Boxes:
    """Concatenate the detections of several streams, such as appearance and motion.

    Args:
        streams: One video's detections from each stream.

    Returns:
        All rows. If any stream has ``no_action``, the others get 1 - the maximum score.

    Raises:
        ValueError: If there is no stream, or the class counts differ.
    """
    class_counts = [stream.scores.shape[1] for stream in streams]
    if len(set(class_counts)) != 1:
        raise ValueError(f"Expected one or more streams with equal class counts: {class_counts}.")
    frames, boxes, scores = (np.concatenate([stream[i] for stream in streams]) for i in range(3))
    if all(stream.no_action is None for stream in streams):
        return Boxes(frames, boxes, scores)
    no_action = [
        1 - stream.scores.max(1) if stream.no_action is None else stream.no_action
        for stream in streams
    ]
    return Boxes(frames, boxes, scores, np.maximum(np.concatenate(no_action), 0))


def _iterate_ranks(frames: NDArray[np.int64]) -> Iterator[tuple[NDArray, NDArray]]:
    """For rank 1, 2, ..., yield each frame's row of that rank (K,) and its preceding rows."""
    ranks = np.arange(len(frames)) - np.searchsorted(frames, frames)
    for rank in range(1, ranks.max(initial=0) + 1):
        rows = np.flatnonzero(ranks == rank)
        yield rows, rows[:, None] - np.arange(rank, 0, -1)


def _merge_duplicates(proposals: Boxes) -> Boxes:
    """Apply class-agnostic soft suppression and box voting, by the criterion of `start_iou`.

    Otherwise duplicates sustain extra tracks, which split one person's boxes between them. Scores
    fall quadratically to 0 at the criterion, so a near-duplicate gives only a low-scoring tube.
    """
    frames, boxes, scores, _ = proposals
    max_scores, root_rows = scores.max(1), np.arange(len(frames))
    score_scales = np.ones(len(frames), np.float32)
    for rows, preceding_rows in _iterate_ranks(frames):
        iou = compute_paired_iou(boxes[rows, None], boxes[preceding_rows])
        is_root = root_rows[preceding_rows] == preceding_rows
        weighted_iou = iou * max_scores[preceding_rows] * is_root
        overlaps, limits = weighted_iou.max(1), DUPLICATE_IOU * max_scores[rows]
        is_duplicate = overlaps > limits
        target_rows = preceding_rows[is_duplicate, weighted_iou[is_duplicate].argmax(1)]
        scores[target_rows] = np.maximum(scores[target_rows], scores[rows[is_duplicate]])
        root_rows[rows[is_duplicate]] = target_rows
        is_scaled = ~is_duplicate & (overlaps > 0)
        score_scales[rows[is_scaled]] = 1 - (overlaps[is_scaled] / limits[is_scaled]) ** 2
    roots, proposal_indices = np.unique(root_rows, return_inverse=True)
    voted_boxes = _average_boxes(proposal_indices, boxes, max_scores**_VOTE_EXPONENT)
    return Boxes(frames[roots], voted_boxes, scores[roots] * score_scales[roots, None])


def _average_boxes(
    proposal_indices: NDArray, boxes: NDArray, scores: NDArray
) -> NDArray[np.float32]:
    weights = scores.astype(np.float64) + 1e-12  # All-zero scores give the unweighted mean.
    sums = np.column_stack([np.bincount(proposal_indices, weights * column) for column in boxes.T])
    return (sums / np.bincount(proposal_indices, weights)[:, None]).astype(np.float32)
