"""Benchmark loading, model selection and the evaluation of imported tubes."""

import json
import logging
from dataclasses import replace

import pytest

from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.tasks.evaluation.benchmark import Benchmark
from tubeflow.tasks.evaluation.detection_metrics import evaluate_imported_results
from tubeflow.tasks.evaluation.model_selection import select_classification_config

HEADER = "video,tube_id,label,frame,x1,y1,x2,y2\n"
RUN_TUBE, WAVE_TUBE = "a,0,run,0,1,2,30,40\n", "b,0,wave,0,1,2,30,40\n"


@pytest.fixture
def benchmark(tmp_path):
    """Two annotated videos, neither of which is on disk."""
    (path := tmp_path / "ground_truth.csv").write_text(HEADER + RUN_TUBE + WAVE_TUBE)
    return Benchmark.load_test_split(str(path), tmp_path, 1, "ojla", False, False)


def test_imported_tubes_are_evaluated_and_table_is_logged(benchmark, tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "tubeflow")
    (tubes_path := tmp_path / "tubes.csv").write_text(HEADER + RUN_TUBE)
    summary = evaluate_imported_results(benchmark, tmp_path / "store", tubes_path, None, [])
    metrics = json.loads(summary.report.with_name("metrics.json").read_text())
    assert metrics["video_ap"]["0.5"] == {"run": 100, "wave": 0}
    assert (metrics["model"], metrics["videos"], metrics["subset"]) == ("tubes.csv", 2, False)
    assert "video-mAP " + 4 * "     50.00" in caplog.text
    assert not capsys.readouterr().out


def test_missing_video_files_raise_dataset_error(benchmark, tmp_path):
    path = str(tmp_path / benchmark.dataset.name)
    with pytest.raises(DatasetError, match="2 of the 2 test videos are missing"):
        Benchmark.load_test_split(path, tmp_path, 1, "ojla", False, requires_video_files=True)


def test_empty_ground_truth_raises_dataset_error(benchmark):
    examples = [replace(example, read_tubes=list) for example in benchmark.examples]
    with pytest.raises(DatasetError, match="no ground-truth tubes"):
        replace(benchmark, examples=examples).read_ground_truth()


@pytest.mark.parametrize(("task", "has_boxes"), [("temporal", True), ("classification", False)])
def test_task_requires_model_capability(benchmark, task, has_boxes):
    assert select_classification_config(benchmark, "classification", "jhmdb", []).model == "jhmdb"
    benchmark = replace(benchmark, dataset=replace(benchmark.dataset, has_boxes=has_boxes))
    with pytest.raises(ConfigurationError, match=f"does not support --task {task}"):
        select_classification_config(benchmark, task, "jhmdb", [])
