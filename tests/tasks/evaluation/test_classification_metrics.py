import json
import logging
from pathlib import Path

import numpy as np
import pytest

from tubeflow.networks.options import NetworkOptions
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.storage.store import Store
from tubeflow.storage.video import Source
from tubeflow.tasks.evaluation.classification_metrics import (
    VideoPrediction,
    compute_accuracies,
    write_metrics,
)


def test_accuracy_averages_logits_and_counts_missing_prediction_as_incorrect():
    logits = np.array([[[0, 1], [0, 1], [0, 1]], [[0, 1], [0, 1], [9, 0]]], "f4")
    examples = [Example(Source(name, Path(name)), 1, list) for name in "ab"]
    dataset = Dataset("synthetic", ("sit", "run"), [], examples)
    predictions = {"a": VideoPrediction.aggregate_logits([logits])}
    options = NetworkOptions(streams="flow+rgb")
    metrics = compute_accuracies(predictions, examples, dataset, ("run", "sit"), options)
    assert metrics["link_accuracy"] == {"flow": 0, "rgb": 50}
    assert (metrics["accuracy"], metrics["clip_accuracy"]) == pytest.approx((50, 100 / 3))


def test_write_metrics_averages_splits_and_logs_table(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tubeflow")
    split_metrics = [
        {
            "dataset": "jhmdb", "split": split, "model": "paper", "subset": split == 2,
            "videos": 5, "missing_videos": split - 1, "failed_videos": 0,
            "accuracy": 20 * split, "clip_accuracy": 10, "link_accuracy": {"rgb": 20 * split},
        }
        for split in (1, 2)
    ]  # fmt: skip
    with Store.open_for_writing(tmp_path) as store:
        metrics, path = write_metrics(store, "classification", split_metrics)
    assert json.loads(path.read_text()) == metrics
    assert path.parent.name == "jhmdb-split1-2-paper-classification-subset"
    assert (metrics["videos"], metrics["accuracy"]) == (10, 30)
    assert metrics["link_accuracy"] == {"rgb": 30} and metrics["splits"] == split_metrics
    assert f"{'video accuracy':<30} 30.00" in caplog.text and f"Metrics: {path}" in caplog.text
