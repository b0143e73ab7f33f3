"""AVA: its files, frame-mAP at key frames, and the export in its format."""

import numpy as np
import pytest

from tubeflow.errors import DatasetError
from tubeflow.storage.exports.exporters import export_tubes
from tubeflow.storage.formats.ava import read_label_map
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import Detections, VideoRecord, VideoResult
from tubeflow.tasks.evaluation.benchmark import Benchmark
from tubeflow.tasks.evaluation.detection_metrics import (
    evaluate_imported_results,
    validate_ground_truth,
)
from tubeflow.tasks.evaluation.key_frame_metrics import sample_stored_detections

BOX = "0.1,0.2,0.5,0.9"
LABEL_MAP_NAME = "ava_action_list_v2.2_for_activitynet_2019.pbtxt"


def load_benchmark(root):
    return Benchmark.load_test_split("ava", root, 1, "ojla", False, False)


@pytest.fixture
def evaluate_file(tmp_path):
    def evaluate_file(root, path):
        benchmark = load_benchmark(root)
        return evaluate_imported_results(benchmark, tmp_path / "reports", None, path, []).metrics

    return evaluate_file


@pytest.fixture
def root(tmp_path):
    """Class 2 is not in the evaluated label map, and second 904 is excluded."""
    files = {
        "ava_val_v2.2.csv": f"-a,0902,{BOX},11,0\n-a,0903,{BOX},11,0\n-a,0903,{BOX},2,0\n"
        f"-a,0904,{BOX},14,1\n-a,0905\n",
        "ava_val_excluded_timestamps_v2.2.csv": "-a,0904\n",
        "ava_action_list_v2.2.pbtxt": 'label {\n  name: "crawl"\n  label_id: 2\n}\n',
        LABEL_MAP_NAME: 'item {\n  name: "sit"\n  id: 11\n}\nitem { id: 14 name: "walk" }\n',
    }
    (tmp_path / "ava/annotations").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "ava/annotations" / name).write_text(text)
    return tmp_path / "ava"


def test_frame_map_equals_that_of_mmaction2(data, evaluate_file):
    metrics = evaluate_file(data / "formats/ava", data / "formats/ava/mmaction2/pred.csv")
    assert metrics["frame_map"]["0.5"] == pytest.approx(9.385522)


def test_only_evaluated_classes_and_key_frames_count(root, tmp_path, evaluate_file):
    scores = {904: 0.9, 902: 0.8, 905: 0.7, 903: 0.6}
    rows = "".join(f"-a,{second},{BOX},11,{score}\n" for second, score in scores.items())
    (tmp_path / "p.csv").write_text(rows)
    expected = {"sit": pytest.approx(100 * (1 + 2 / 3) / 2)}
    assert evaluate_file(root, tmp_path / "p.csv")["frame_ap"]["0.5"] == expected
    assert read_label_map(root / "annotations/ava_action_list_v2.2.pbtxt") == {2: "crawl"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("-a,902,10,20,50,90,11,1", "row 1: corners must be from 0 to 1"),
        (f"-a,902.5,{BOX},11,1", "whole seconds"),
        (f"-a,902,{BOX},0,1", "class_id must be an integer from 1"),
        (f"-a,902,{BOX},11", "score is missing"),
        (f"b,902,{BOX},11,1", "no row with a class of the label map and a video"),
    ],
)
def test_invalid_detections_raise_dataset_error(root, tmp_path, evaluate_file, row, message):
    (tmp_path / "p.csv").write_text(row)
    with pytest.raises(DatasetError, match=message):
        evaluate_file(root, tmp_path / "p.csv")


def test_clip_outside_its_conventional_directory_is_rejected(root, make_video):
    make_video(root / "videos/-a.mp4")
    with pytest.raises(DatasetError, match="videos_15min"):
        validate_ground_truth(load_benchmark(root))
    path = make_video(root / "videos_15min/-a.mp4")
    validate_ground_truth(benchmark := load_benchmark(root))
    assert benchmark.examples[0].source.path == path


def test_stored_detections_are_sampled_at_key_frames_and_exported(root, tmp_path):
    frames, fps = np.arange(100), 30000 / 1001
    boxes = np.where(np.isin(frames, [59, 89])[:, None], [20, 20, 100, 90], [150, 0, 160, 10])
    detections = Detections(frames, boxes, np.tile([0.25, 0.75], (100, 1)))
    record = VideoRecord(
        "-a.mkv", str(root / "videos_15min/-a.mkv"), frames=100, fps=fps, width=200, height=100,
        labels=("wave", "sit"),
    )  # fmt: skip
    with Store.open_for_writing(tmp_path / "store") as store:
        store.commit_results([VideoResult(record, detections, [])])
    store = Store(tmp_path / "store")
    table = sample_stored_detections(load_benchmark(root), store, list(store.records.values()))
    assert table[["timestamp", "x1", "class_id"]].values.tolist() == [
        [902, 0.1, 11],
        [903, 0.1, 11],
    ]
    label_map_path = root / "annotations" / LABEL_MAP_NAME
    (path,) = export_tubes(
        store, tmp_path / "a.csv", format_name="ava", label_map_path=label_map_path
    )
    assert path.read_text().splitlines()[2:] == [f"-a,{s},{BOX},11,0.75" for s in (902, 903)]
    path, label_map_path = export_tubes(store, tmp_path / "b.csv", format_name="ava", min_score=0.5)
    assert read_label_map(label_map_path) == {1: "wave", 2: "sit"}
    assert path.read_text().splitlines()[2] == f"-a,902,{BOX},2,0.75"
