"""Overlaps between predicted and ground-truth tubes, and their matching under a protocol."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ojla.tube import Tube, compute_paired_iou

TubesByVideo = Mapping[str, Sequence[Tube]]
Indices = NDArray[np.int64]
Floats = NDArray[np.float64]

_PAIR_BATCH_SIZE = 200_000
"""The number of box pairs whose IoU is computed at once."""


@dataclass(frozen=True)
class Protocol:
    """The conventions in which published evaluators differ."""

    box_pad: float
    """Added to each width and height: -1 measures between the centres of the edge pixels."""
    frame_pad: int
    """Added to each frame count in temporal IoU: -1 gives the last frame minus the first."""
    least_shared: int
    """Tubes with fewer common frames have IoU 0, unless their frame ranges are equal."""
    strict: bool
    """Whether a match requires IoU > threshold, instead of IoU >= threshold."""
    second_choice: bool
    """Whether a prediction may match another ground truth if its best is already matched."""
    envelope: bool
    """Whether AP is the all-point area under the precision envelope, instead of trapezoidal."""
    tube_nms: float | None
    """The IoU threshold of per-class non-maximum suppression of tubes; None disables it."""


PROTOCOLS = {
    "ojla": Protocol(0, 0, 2, strict=True, second_choice=True, envelope=True, tube_nms=None),
    "act": Protocol(0, 0, 1, strict=False, second_choice=True, envelope=False, tube_nms=0.3),
    "multisports": Protocol(
        -1, -1, 2, strict=False, second_choice=False, envelope=True, tube_nms=None
    ),
}


def get_protocol(name: str) -> Protocol:
    """Return ``PROTOCOLS[name]``, or raise ValueError."""
    if name not in PROTOCOLS:
        raise ValueError(f"Unknown protocol {name!r}: use {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]


class Instances(NamedTuple):
    """The labels and scores of tubes."""

    labels: Indices
    scores: Floats


class BoxTable(NamedTuple):
    """N boxes as columns. Only boxes with equal ``frame_keys`` can overlap."""

    frame_keys: Indices
    corners: NDArray[np.floating]
    """(N, 4): x1, y1, x2, y2."""
    labels: Indices
    scores: NDArray[np.floating]


class Pairs(NamedTuple):
    """A sparse overlap matrix of predicted and ground-truth instances."""

    prediction_indices: Indices
    truth_indices: Indices
    overlaps: Floats


class TubeTable:
    """The tubes of several videos as columns, sorted by descending score."""

    def __init__(self, tubes_by_video: TubesByVideo, video_names: Sequence[str]) -> None:
        entries = [
            (video_index, tube)
            for video_index, name in enumerate(video_names)
            for tube in tubes_by_video.get(name, ())
        ]
        self.input_indices = np.argsort([-tube.score for _, tube in entries], kind="stable")
        """Each tube's index in the concatenated input."""
        entries = [entries[index] for index in self.input_indices]
        tubes = [tube for _, tube in entries]
        self.video_indices = np.array([video_index for video_index, _ in entries], np.int64)
        self.lengths = np.array([len(tube.boxes) for tube in tubes], np.int64)
        self.tubes = Instances(
            np.array([tube.label for tube in tubes], np.int64),
            np.array([tube.score for tube in tubes], np.float64),
        )
        start_frames = np.array([tube.start_frame for tube in tubes], np.int64)
        self.start_keys = (self.video_indices << 40) + start_frames
        """Each tube's video index and start frame, packed into one integer."""
        self.box_tube_indices, frame_keys = _concatenate_ranges(self.start_keys, self.lengths)
        self.boxes = BoxTable(
            frame_keys,
            np.concatenate([np.empty((0, 4), np.float32), *(tube.boxes for tube in tubes)]),
            self.tubes.labels[self.box_tube_indices],
            np.concatenate([np.empty(0, np.float32), *(tube.scores for tube in tubes)]),
        )
        for values in self.boxes.corners, self.boxes.scores, self.tubes.scores:
            if not np.isfinite(values).all():
                raise ValueError("Evaluated tubes must have finite boxes and scores.")

    def __len__(self) -> int:
        return len(self.lengths)


class Overlaps(NamedTuple):
    """The overlap measures of all tubes with a common frame, regardless of label."""

    spatial: Pairs
    temporal: Pairs
    tubes: Pairs


def compute_overlaps(predictions: TubeTable, truth: TubeTable, protocol: Protocol) -> Overlaps:
    """Compute all overlaps. Tube IoU is temporal IoU times the mean box IoU on common frames."""
    predicted_tubes, true_tubes, intersection = _find_concurrent_tubes(predictions, truth)
    keys = predicted_tubes * len(truth) + true_tubes
    iou_sums = np.zeros(len(keys))
    for rows, columns, iou in _iterate_box_overlaps(predictions.boxes, truth.boxes, protocol):
        box_keys = predictions.box_tube_indices[rows] * len(truth) + truth.box_tube_indices[columns]
        np.add.at(iou_sums, np.searchsorted(keys, box_keys), iou)
    union = predictions.lengths[predicted_tubes] + truth.lengths[true_tubes] - intersection
    is_counted = (intersection >= protocol.least_shared) | (intersection == union)
    spatial_iou = is_counted * iou_sums / intersection
    temporal_iou = np.divide(
        is_counted * (intersection + protocol.frame_pad),
        union + protocol.frame_pad,
        out=np.ones(len(keys)),
        where=intersection < union,
    )
    return Overlaps(
        Pairs(predicted_tubes, true_tubes, spatial_iou),
        Pairs(predicted_tubes, true_tubes, temporal_iou),
        Pairs(predicted_tubes, true_tubes, spatial_iou * temporal_iou),
    )


def compute_box_overlaps(predictions: BoxTable, truth: BoxTable, protocol: Protocol) -> Pairs:
    """Compute the IoU of the boxes that have the same frame and label, and intersect."""
    batches = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]
    for rows, columns, iou in _iterate_box_overlaps(predictions, truth, protocol):
        is_same_label = predictions.labels[rows] == truth.labels[columns]
        batches.append(Pairs(rows[is_same_label], columns[is_same_label], iou[is_same_label]))
    return Pairs(*map(np.concatenate, zip(*batches, strict=True)))


def tube_iou(a: Sequence[Tube], b: Sequence[Tube], protocol: str = "ojla") -> Floats:
    """Compute the spatio-temporal IoU of every pair of tubes, regardless of label.

    Args:
        a: N tubes of one video.
        b: M tubes of the same video.
        protocol: A key of `PROTOCOLS`.

    Returns:
        The IoU matrix (N, M).

    Raises:
        ValueError: If ``protocol`` is unknown or a tube has non-finite values.
    """
    table_a, table_b = TubeTable({"": a}, [""]), TubeTable({"": b}, [""])
    rows, columns, overlaps = compute_overlaps(table_a, table_b, get_protocol(protocol)).tubes
    iou = np.zeros((len(a), len(b)))
    iou[table_a.input_indices[rows], table_b.input_indices[columns]] = overlaps
    return iou


def apply_tube_nms(predictions: TubeTable, protocol: Protocol) -> NDArray[np.bool_]:
    """Return a mask of the tubes that the protocol's non-maximum suppression retains."""
    is_retained = np.ones(len(predictions), bool)
    if protocol.tube_nms is not None:
        rows, columns, overlaps = compute_overlaps(predictions, predictions, protocol).tubes
        labels, scores = predictions.tubes
        can_suppress = (scores[rows] > scores[columns]) & (labels[rows] == labels[columns])
        can_suppress &= overlaps > protocol.tube_nms
        for row, column in zip(rows[can_suppress], columns[can_suppress], strict=True):
            is_retained[column] &= not is_retained[row]
    return is_retained


def apply_threshold(overlaps: Floats, threshold: float, protocol: Protocol) -> NDArray[np.bool_]:
    """Return a mask of the ``overlaps`` that meet ``threshold`` under ``protocol``."""
    return overlaps > threshold if protocol.strict else overlaps >= threshold


def match_greedily(pairs: Pairs, threshold: float, protocol: Protocol) -> Indices:
    """Return the indices of the true-positive predictions, for ``pairs`` sorted by priority.

    Sequential greedy matching selects every pair that is first for both its prediction and its
    ground truth, so each iteration selects all such pairs at once.
    """
    is_candidate = apply_threshold(pairs.overlaps, threshold, protocol)
    if not protocol.second_choice:
        max_overlaps = np.zeros(pairs.prediction_indices.max(initial=0) + 1)
        np.maximum.at(max_overlaps, pairs.prediction_indices, pairs.overlaps)
        is_candidate &= pairs.overlaps == max_overlaps[pairs.prediction_indices]
    rows, columns = pairs.prediction_indices[is_candidate], pairs.truth_indices[is_candidate]
    true_positives = [rows[:0]]
    while len(rows):
        is_selected = _mark_first_occurrences(rows) & _mark_first_occurrences(columns)
        true_positives.append(rows[is_selected])
        is_unmatched = ~np.isin(rows, rows[is_selected]) & ~np.isin(columns, columns[is_selected])
        rows, columns = rows[is_unmatched], columns[is_unmatched]
    return np.concatenate(true_positives)


def _find_concurrent_tubes(a: TubeTable, b: TubeTable) -> tuple[Indices, Indices, Indices]:
    """Return the sorted index pairs of the tubes that share frames, and their number of frames."""

    def find_starts_within(outer: TubeTable, inner: TubeTable, offset: int) -> list[Indices]:
        order = np.argsort(inner.start_keys, kind="stable")
        starts, stops = np.searchsorted(
            inner.start_keys[order], [outer.start_keys + offset, outer.start_keys + outer.lengths]
        )
        outer_indices, sorted_indices = _concatenate_ranges(starts, stops - starts)
        return [outer_indices, order[sorted_indices]]

    rows, columns = np.hstack([find_starts_within(a, b, 0), find_starts_within(b, a, 1)[::-1]])
    order = np.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    stop_keys = np.minimum((a.start_keys + a.lengths)[rows], (b.start_keys + b.lengths)[columns])
    return rows, columns, stop_keys - np.maximum(a.start_keys[rows], b.start_keys[columns])


def _iterate_box_overlaps(a: BoxTable, b: BoxTable, protocol: Protocol) -> Iterator[Pairs]:
    """Yield the pairs of boxes with a positive IoU, in batches of bounded size.

    ``b`` is sorted by frame and then by x1, so the candidates of a box of ``a`` are one range.
    """
    if not len(b.corners):
        return
    frame_keys, frame_indices = np.unique(b.frame_keys, return_inverse=True)
    max_widths = np.zeros(len(frame_keys))
    np.maximum.at(max_widths, frame_indices, b.corners[:, 2].astype(np.float64) - b.corners[:, 0])
    order = np.lexsort((b.corners[:, 0], frame_indices))
    sort_keys = frame_indices[order] + 1j * b.corners[order, 0]  # Compared lexicographically.
    del frame_indices
    margin = max(protocol.box_pad, 0)
    for first_row in range(0, len(a.corners), _PAIR_BATCH_SIZE):
        block = slice(first_row, first_row + _PAIR_BATCH_SIZE)
        indices = np.searchsorted(frame_keys, a.frame_keys[block]).clip(max=len(frame_keys) - 1)
        min_x1, max_x1 = a.corners[block, 0] - max_widths[indices], a.corners[block, 2]
        starts = np.searchsorted(sort_keys, indices + 1j * (min_x1 - margin))
        stops = np.searchsorted(sort_keys, indices + 1j * (max_x1 + margin), "right")
        counts = np.maximum(stops - starts, 0) * (frame_keys[indices] == a.frame_keys[block])
        batch_numbers = np.cumsum(counts) // _PAIR_BATCH_SIZE
        for batch in np.split(np.arange(len(counts)), np.flatnonzero(np.diff(batch_numbers)) + 1):
            batch_indices, sorted_indices = _concatenate_ranges(starts[batch], counts[batch])
            rows, columns = first_row + batch[batch_indices], order[sorted_indices]
            iou = compute_paired_iou(a.corners[rows], b.corners[columns], protocol.box_pad)
            yield Pairs(rows[iou > 0], columns[iou > 0], iou[iou > 0])


def _mark_first_occurrences(values: Indices) -> NDArray[np.bool_]:
    indices = np.arange(len(values))
    first_indices = np.full(values.max(initial=0) + 1, len(values))
    np.minimum.at(first_indices, values, indices)
    return first_indices[values] == indices


def _concatenate_ranges(starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    """Concatenate integer ranges; return each element's range index and its value."""
    range_indices = np.repeat(np.arange(len(starts)), lengths)
    offsets = starts - np.cumsum(lengths) + lengths
    return range_indices, np.arange(len(range_indices)) + offsets[range_indices]
