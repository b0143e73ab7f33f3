"""Metrics of video classification and temporal detection, which use no boxes or linking."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import ojla
from tubeflow.errors import DatasetError
from tubeflow.networks.loading.model_card import ModelCard
from tubeflow.networks.options import NetworkOptions
from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.storage.store import Store
from tubeflow.tasks.evaluation.benchmark import Benchmark, format_report_suffix

logger = logging.getLogger(__name__)

_TEMPORAL_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5)


@dataclass(frozen=True)
class VideoPrediction:
    """A chain's output for one video, in the model's label indices. Empty without a person.

    Attributes:
        link_labels: The video's highest-scoring class at each link of the chain.
        clip_labels: Each clip's highest-scoring class at the last link.
        segments: Temporal detections, as tubes with placeholder boxes.
    """

    link_labels: Sequence[int] = ()
    clip_labels: Sequence[int] = ()
    segments: Sequence[ojla.Tube] = field(default=(), compare=False)

    @classmethod
    def aggregate_logits(
        cls, logits: Sequence[NDArray[np.float32]], segments: Sequence[ojla.Tube] = ()
    ) -> Self:
        """Average logits over clips and chains, before any softmax.

        Args:
            logits: One array (link_count, clip_count, class_count) per chain of the ensemble.
                `clip_labels` uses only the first.
        """
        video_logits = np.mean([chain_logits.mean(1) for chain_logits in logits], 0)
        return cls(video_logits.argmax(1).tolist(), logits[0][-1].argmax(1).tolist(), segments)


def evaluate_predictions(
    benchmark: Benchmark, task: str, predictions: Mapping[str, VideoPrediction], card: ModelCard
) -> dict[str, Any]:
    """Return one split's contents of metrics.json for the `task` "classification" or "temporal".

    A test video that is not a key of `predictions` counts as failed.
    """
    examples = benchmark.examples
    metadata = benchmark.build_metadata(card.name, len(examples) - len(predictions))
    if task == "temporal":
        return metadata | {"temporal_map": _compute_temporal_map(benchmark, predictions, card)}
    return metadata | compute_accuracies(
        predictions, examples, benchmark.dataset, card.labels, card.network
    )


def compute_accuracies(
    predictions: Mapping[str, VideoPrediction], examples: Sequence[Example], dataset: Dataset,
    model_labels: Sequence[str], options: NetworkOptions,
) -> dict[str, Any]:  # fmt: skip
    """Return `accuracy`, `clip_accuracy` and `link_accuracy` (by stream name), in percent.

    A video without a prediction counts as incorrect, and one without a class is excluded.

    Raises:
        DatasetError: No example has a class.
    """
    pairs = [
        (predictions.get(example.source.video, VideoPrediction()), dataset.labels[example.label])
        for example in examples
        if example.label >= 0
    ]
    if not pairs:
        raise DatasetError(
            f"The selected test videos of {dataset.name} have no class. Check the annotations."
        )
    link_names = options.streams if options.fusion == "chain" else ["+".join(options.streams)]
    link_accuracy = {}
    for index, name in enumerate(link_names):
        link_accuracy[name] = 100 * fmean(
            bool(prediction.link_labels) and model_labels[prediction.link_labels[index]] == expected
            for prediction, expected in pairs
        )
    is_clip_correct = [
        model_labels[label] == expected
        for prediction, expected in pairs
        for label in prediction.clip_labels
    ]
    return {
        "accuracy": link_accuracy[link_names[-1]],
        "clip_accuracy": 100 * fmean(is_clip_correct or [0]),
        "link_accuracy": link_accuracy,
    }


def write_metrics(
    store: Store, task: str, split_metrics: Sequence[Mapping[str, Any]]
) -> tuple[dict[str, Any], Path]:
    """Write metrics.json and log its table. Several splits are averaged, and kept under `splits`.

    Returns:
        The file's contents and its path.
    """
    metrics = dict(split_metrics[0])
    if len(split_metrics) > 1:
        metrics["split"] = "-".join(str(split["split"]) for split in split_metrics)
        metrics["splits"] = list(split_metrics)
        metrics["subset"] = any(split["subset"] for split in split_metrics)
        for name in ("videos", "missing_videos", "failed_videos"):
            metrics[name] = sum(split[name] for split in split_metrics)
        for name in metrics.keys() & {"accuracy", "clip_accuracy"}:
            metrics[name] = fmean(split[name] for split in split_metrics)
        for name in metrics.keys() & {"link_accuracy", "temporal_map"}:
            metrics[name] = {
                key: fmean(split[name][key] for split in split_metrics) for key in metrics[name]
            }
    report_name = f"{metrics['dataset']}-split{metrics['split']}-{metrics['model']}-{task}"
    directory = store.create_report_directory(report_name + format_report_suffix(metrics))
    path = directory / "metrics.json"
    write_text_atomically(path, json.dumps(metrics, indent=1))
    lines = [f"{row['figure']:<30}{row['percent']:6.2f}" for row in build_metric_rows(metrics)]
    logger.info("%s\n%s\nMetrics: %s", directory.name, "\n".join(lines), path)
    return metrics, path


def build_metric_rows(metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return one table row per metric, with the keys `figure` (its name) and `percent`."""
    if "temporal_map" in metrics:
        values = {f"temporal mAP at {iou}": value for iou, value in metrics["temporal_map"].items()}
    else:
        values = {"video accuracy": metrics["accuracy"], "clip accuracy": metrics["clip_accuracy"]}
        for link_name, accuracy in metrics["link_accuracy"].items():
            values[f"video accuracy after {link_name}"] = accuracy
    return [{"figure": name, "percent": round(value, 2)} for name, value in values.items()]


def _compute_temporal_map(
    benchmark: Benchmark, predictions: Mapping[str, VideoPrediction], card: ModelCard
) -> dict[str, float]:
    """Return video-mAP in percent by temporal IoU threshold."""
    ground_truth = benchmark.read_ground_truth()
    segments = benchmark.select_scored_tubes(
        {video_name: prediction.segments for video_name, prediction in predictions.items()},
        card.labels,
    )
    map_by_threshold = {}
    for threshold in _TEMPORAL_THRESHOLDS:
        ap_by_label = ojla.video_ap(
            ground_truth, segments, threshold, protocol=benchmark.protocol, overlap="temporal"
        )
        map_by_threshold[f"{threshold:g}"] = 100 * fmean(ap_by_label.values())
    return map_by_threshold
