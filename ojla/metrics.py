"""Video-AP, frame-AP and error analysis."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ojla.matching import (
    BoxTable,
    Floats,
    Instances,
    Overlaps,
    Pairs,
    Protocol,
    TubesByVideo,
    TubeTable,
    apply_threshold,
    apply_tube_nms,
    compute_box_overlaps,
    compute_overlaps,
    get_protocol,
    match_greedily,
)

REPORTED_THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75)
AVERAGED_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))


@dataclass(frozen=True)
class Evaluation:
    """All metrics of one evaluation. APs and accuracy are in percent; APs are keyed by IoU."""

    protocol: str
    video_map: dict[str, float]
    frame_map: dict[str, float]
    spatial_map: dict[str, float]
    """Video-mAP with the mean box IoU on common frames as the overlap."""
    temporal_map: dict[str, float]
    """Video-mAP with temporal IoU as the overlap."""
    video_ap: dict[str, dict[int, float]]
    frame_ap: dict[str, dict[int, float]]
    accuracy: float
    """The percentage of videos whose top-scoring tube has one of their ground-truth labels."""
    errors: dict[str, int]
    """Tube counts at threshold 0.5: correct, localisation, class, time, other and missed."""
    curves: dict[int, dict[str, list[float]]]
    """Each class's recall and precision, from 0 to 1, at threshold 0.5."""


def evaluate(truth: TubesByVideo, found: TubesByVideo, *, protocol: str = "ojla") -> Evaluation:
    """Compute all metrics of predicted tubes.

    Args:
        truth: Ground-truth tubes by video name. Only these videos are evaluated.
        found: Predicted tubes by video name. An absent video has no predictions.
        protocol: A key of `PROTOCOLS`.

    Returns:
        The metrics. Means are over the classes that have ground truth.

    Raises:
        ValueError: If ``truth`` has no tube, ``protocol`` is unknown or a value is not finite.
    """
    evaluator = _Evaluator(truth, found, protocol)
    if not len(evaluator.truth):
        raise ValueError("truth must contain at least one ground-truth tube.")
    tube_ranking = evaluator.rank_tubes("tubes")
    video_table = tube_ranking.compute_ap_table()
    frame_table = evaluator.rank_boxes().compute_ap_table()
    counts = Counter(evaluator.classify_errors(0.5))
    return Evaluation(
        protocol=protocol,
        video_map=_average_classes(video_table),
        frame_map=_average_classes(frame_table),
        spatial_map=_average_classes(evaluator.rank_tubes("spatial").compute_ap_table()),
        temporal_map=_average_classes(evaluator.rank_tubes("temporal").compute_ap_table()),
        video_ap=video_table,
        frame_ap=frame_table,
        accuracy=100 * evaluator.compute_accuracy(),
        errors={
            cause: counts[cause] for cause in ("correct", "localisation", "class", "time", "other")
        }
        | {"missed": len(evaluator.truth) - counts["correct"]},
        curves={
            label: {"recall": recall.tolist(), "precision": precision.tolist()}
            for label, (recall, precision) in tube_ranking.compute_curves(0.5).items()
        },
    )


def video_ap(
    truth: TubesByVideo,
    found: TubesByVideo,
    threshold: float = 0.5,
    *,
    protocol: str = "ojla",
    overlap: Literal["tubes", "spatial", "temporal"] = "tubes",
) -> dict[int, float]:
    """Compute the average precision of tubes.

    Args:
        truth: Ground-truth tubes by video name.
        found: Predicted tubes by video name.
        threshold: The IoU threshold, in (0, 1].
        protocol: A key of `PROTOCOLS`.
        overlap: Tube IoU, or only its spatial or temporal factor.

    Returns:
        The AP, from 0 to 1, of each class that has ground truth.

    Raises:
        ValueError: If an argument is out of range or a value is not finite.
    """
    if overlap not in ("tubes", "spatial", "temporal"):
        raise ValueError(f"overlap must be tubes, spatial or temporal, not {overlap!r}.")
    return _Evaluator(truth, found, protocol).rank_tubes(overlap).compute_ap(threshold)


def frame_ap(
    truth: TubesByVideo, found: TubesByVideo, threshold: float = 0.5, *, protocol: str = "ojla"
) -> dict[int, float]:
    """Compute the average precision of the tubes' individual boxes, ranked by per-frame score.

    Args:
        truth: Ground-truth tubes by video name.
        found: Predicted tubes by video name.
        threshold: The box IoU threshold, in (0, 1].
        protocol: A key of `PROTOCOLS`.

    Returns:
        The AP, from 0 to 1, of each class that has ground truth.

    Raises:
        ValueError: If an argument is out of range or a value is not finite.
    """
    return _Evaluator(truth, found, protocol).rank_boxes().compute_ap(threshold)


def causes(
    truth: TubesByVideo, found: TubesByVideo, threshold: float = 0.5, *, protocol: str = "ojla"
) -> dict[str, list[str]]:
    """Classify each predicted tube as correct, or by its type of error.

    Args:
        truth: Ground-truth tubes by video name.
        found: Predicted tubes by video name.
        threshold: The tube IoU threshold, in (0, 1].
        protocol: A key of `PROTOCOLS`.

    Returns:
        For each video of ``truth``, one category per predicted tube, in input order: correct,
        localisation, class, time, other, or suppressed (by the protocol's NMS).

    Raises:
        ValueError: If an argument is out of range or a value is not finite.
    """
    evaluator = _Evaluator(truth, found, protocol)
    input_order = np.argsort(evaluator.predictions.input_indices)
    categories = iter(evaluator.classify_errors(threshold)[input_order])
    return {name: [next(categories) for _ in found.get(name, ())] for name in evaluator.video_names}


def compute_box_ap(
    truth: BoxTable, predictions: BoxTable, threshold: float, protocol: Protocol
) -> dict[int, float]:
    """Compute the average precision of boxes that belong to no tube, as on AVA's key frames.

    Args:
        truth: The ground-truth boxes.
        predictions: The predicted boxes.
        threshold: The box IoU threshold, in (0, 1].
        protocol: The matching rules.

    Returns:
        The AP, from 0 to 1, of each class that has ground truth.

    Raises:
        ValueError: If ``threshold`` is out of range.
    """
    return _rank_boxes(predictions, truth, protocol).compute_ap(threshold)


def _integrate_curve(recall: Floats, precision: Floats, use_envelope: bool) -> float:
    """Return the area under a precision-recall curve that starts at recall 0 and precision 1."""
    if use_envelope:
        heights = np.maximum.accumulate(precision[::-1])[::-1]
    else:
        heights = (precision + np.append(1, precision)[:-1]) / 2
    return float(np.diff(recall, prepend=0) @ heights)


class _Ranking:
    """Predictions sorted by score within each class, for matching at any threshold."""

    def __init__(
        self,
        predictions: Instances | BoxTable,
        truth: Instances | BoxTable,
        pairs: Pairs,
        is_retained: NDArray[np.bool_],
        protocol: Protocol,
    ) -> None:
        self.protocol, self.prediction_count = protocol, len(is_retained)
        indices = np.argsort(-predictions.scores, kind="stable")
        indices = indices[is_retained[indices]]
        self.classes = {
            int(label): (indices[predictions.labels[indices] == label], truth_count)
            for label, truth_count in zip(*np.unique(truth.labels, return_counts=True), strict=True)
        }
        rows, columns, _ = pairs
        is_candidate = is_retained[rows] & (predictions.labels[rows] == truth.labels[columns])
        rows, columns, overlaps = (values[is_candidate] for values in pairs)
        order = np.lexsort((columns, -overlaps, rows, -predictions.scores[rows]))
        self.pairs = Pairs(rows[order], columns[order], overlaps[order])

    def find_true_positives(self, threshold: float) -> NDArray[np.bool_]:
        if not 0 < threshold <= 1:
            raise ValueError(f"threshold must be above 0 and at most 1, not {threshold}.")
        is_true_positive = np.zeros(self.prediction_count, bool)
        is_true_positive[match_greedily(self.pairs, threshold, self.protocol)] = True
        return is_true_positive

    def compute_curves(self, threshold: float) -> dict[int, tuple[Floats, Floats]]:
        """Return each class's recall and precision."""
        is_true_positive, curves = self.find_true_positives(threshold), {}
        for label, (indices, truth_count) in self.classes.items():
            counts = np.cumsum(is_true_positive[indices])
            curves[label] = counts / truth_count, counts / np.arange(1, len(indices) + 1)
        return curves

    def compute_ap(self, threshold: float) -> dict[int, float]:
        return {
            label: _integrate_curve(*curve, self.protocol.envelope)
            for label, curve in self.compute_curves(threshold).items()
        }

    def compute_ap_table(self) -> dict[str, dict[int, float]]:
        """Return the AP in percent, by threshold and class."""
        table = {
            threshold: {label: 100 * ap for label, ap in self.compute_ap(threshold).items()}
            for threshold in {*REPORTED_THRESHOLDS, *AVERAGED_THRESHOLDS}
        }
        averages = {
            label: fmean(table[threshold][label] for threshold in AVERAGED_THRESHOLDS)
            for label in self.classes
        }
        reported = {str(threshold): table[threshold] for threshold in REPORTED_THRESHOLDS}
        return reported | {"0.5:0.95": averages}


class _Evaluator:
    """Predicted and ground-truth tubes, with their precomputed overlaps."""

    def __init__(self, truth: TubesByVideo, predictions: TubesByVideo, protocol: str) -> None:
        self.protocol, self.video_names = get_protocol(protocol), sorted(truth)
        self.truth = TubeTable(truth, self.video_names)
        self.predictions = TubeTable(predictions, self.video_names)

    @cached_property
    def overlaps(self) -> Overlaps:
        return compute_overlaps(self.predictions, self.truth, self.protocol)

    @cached_property
    def nms_mask(self) -> NDArray[np.bool_]:
        return apply_tube_nms(self.predictions, self.protocol)

    def rank_tubes(self, overlap_name: str) -> _Ranking:
        pairs = getattr(self.overlaps, overlap_name)
        return _Ranking(
            self.predictions.tubes, self.truth.tubes, pairs, self.nms_mask, self.protocol
        )

    def rank_boxes(self) -> _Ranking:
        return _rank_boxes(self.predictions.boxes, self.truth.boxes, self.protocol)

    def compute_accuracy(self) -> float:
        video_indices, top_tubes = np.unique(self.predictions.video_indices, return_index=True)
        true_labels = set(zip(self.truth.video_indices, self.truth.tubes.labels, strict=True))
        top_labels = set(zip(video_indices, self.predictions.tubes.labels[top_tubes], strict=True))
        return len(true_labels & top_labels) / len(np.unique(self.truth.video_indices))

    def classify_errors(self, threshold: float) -> NDArray[np.object_]:
        """Return the first applicable category of each predicted tube."""
        rows, columns, overlaps = self.overlaps.tubes
        is_same_label = self.predictions.tubes.labels[rows] == self.truth.tubes.labels[columns]
        meets_threshold = apply_threshold(overlaps, threshold, self.protocol)
        is_overlapping = is_same_label & (overlaps > 0)
        is_temporal_error = self.overlaps.temporal.overlaps < self.overlaps.spatial.overlaps
        rules = [
            ("suppressed", np.flatnonzero(~self.nms_mask)),
            ("correct", np.flatnonzero(self.rank_tubes("tubes").find_true_positives(threshold))),
            ("other", rows[is_same_label & meets_threshold]),  # A duplicate of a true positive.
            ("class", rows[meets_threshold]),
            ("time", rows[is_overlapping & is_temporal_error]),
            ("localisation", rows[is_overlapping]),
        ]
        categories = np.full(len(self.predictions), "other", object)
        for category, tube_indices in reversed(rules):
            categories[tube_indices] = category
        return categories


def _rank_boxes(predictions: BoxTable, truth: BoxTable, protocol: Protocol) -> _Ranking:
    pairs = compute_box_overlaps(predictions, truth, protocol)
    return _Ranking(predictions, truth, pairs, np.ones(len(predictions.labels), bool), protocol)


def _average_classes(table: dict[str, dict[int, float]]) -> dict[str, float]:
    return {threshold: fmean(class_aps.values()) for threshold, class_aps in table.items()}
