import json
import shutil
from functools import partial

import pandas as pd
import pytest

from tubeflow import flows
from tubeflow.errors import TubeflowError
from tubeflow.networks.loading.model_card import read_card
from tubeflow.tasks.summary import VideosFailed


@pytest.fixture
def run_evaluate(
    prefect_api_url, external_cluster, store_directory, short_clip_settings, ucf101_model_directory
):
    model = str(ucf101_model_directory)
    return partial(
        flows.evaluate,
        store=store_directory,
        scheduler=external_cluster.address,
        model=model,
        settings=short_clip_settings,
    )


def test_training_excludes_copies_of_test_videos(ucf101_model_directory):
    card = read_card(ucf101_model_directory)
    assert sorted(card.trained_on) == ["Biking/v_Biking_train0", "Biking/v_Biking_train1"]
    assert card.labels == ("Biking",)


def test_detector_steps_overrides_the_detector_schedule(ucf101_model_directory):
    steps = pd.read_csv(ucf101_model_directory / "losses.csv").groupby("network").step.max()
    assert steps.to_dict() == {"the single-shot detector": 3, "the chain": 2}


def test_undertrained_detector_falls_back_to_detr_boxes(ucf101_model_directory):
    assert "people.boxes=detr" in read_card(ucf101_model_directory).settings


def test_train_requires_replace_to_overwrite_a_model(
    prefect_api_url, ucf101_model_directory, tmp_path
):
    with pytest.raises(TubeflowError, match="already contains a model"):
        flows.train("ucf101", tmp_path, ucf101_model_directory, tmp_path / "store")


def test_evaluate_rejects_training_videos(
    run_evaluate, write_ucf101_dataset, tmp_path, store_directory
):
    root = write_ucf101_dataset(tmp_path, train=[5], test=[0, 1, 2])
    with pytest.raises(TubeflowError, match="trained on 2 of these 3 test videos"):
        run_evaluate("ucf101", root)
    shutil.copy(root / "ucfTrainTestlist/trainlist01.txt", root / "ucfTrainTestlist/testlist01.txt")
    with pytest.raises(TubeflowError, match="trained on 1 of these 1 test video"):
        run_evaluate("ucf101", root)
    assert pd.read_parquet(store_directory / "videos").empty


def test_missing_videos_stop_the_run_or_mark_a_subset(run_evaluate, write_ucf101_dataset, tmp_path):
    root = write_ucf101_dataset(tmp_path, train=[0], test=[2, 3])
    (root / "UCF-101/Biking/v_Biking_test1.avi").unlink()
    with pytest.raises(TubeflowError, match="1 of the 2 test videos are missing"):
        run_evaluate("ucf101", root)
    report_path = run_evaluate("ucf101", root, available_only=True).report
    metrics = json.loads(report_path.with_name("metrics.json").read_text())
    expected_metrics = {
        "videos": 1,
        "missing_videos": 1,
        "subset": True,
        "split": 1,
        "protocol": "ojla",
    }
    assert metrics.items() >= expected_metrics.items()
    assert list(metrics["video_ap"]["0.5"]) == metrics["trained"]["classes"] == ["Biking"]
    assert metrics["text_scored"] == {"classes": []}
    assert run_evaluate("ucf101", root, available_only=True, model=None).computed == 0


def test_exported_tubes_score_100_and_a_failed_video_counts_as_missed(
    run_evaluate,
    video_directory,
    store_directory,
    ucf101_model_directory,
    short_clip_settings,
    external_cluster,
    tmp_path,
):
    from tubeflow.storage.exports.exporters import export_tubes
    from tubeflow.storage.store import Store

    for path, name in zip(sorted(video_directory.rglob("*.avi")), "ab", strict=True):
        path.write_bytes(path.read_bytes() + name.encode())  # differs from the training videos
    flows.detect(
        video_directory,
        store_directory,
        str(ucf101_model_directory),
        short_clip_settings,
        scheduler=external_cluster.address,
    )
    (ground_truth_path,) = export_tubes(Store(store_directory), tmp_path / "truth.csv")
    assert run_evaluate(str(ground_truth_path), video_directory).metrics["video_map"][
        "0.5"
    ] == pytest.approx(100)

    (video_directory / "a/clip.avi").write_text("no longer a video")
    with pytest.raises(VideosFailed) as raised:
        run_evaluate(str(ground_truth_path), video_directory)
    metrics = raised.value.summary.metrics
    assert (metrics["videos"], metrics["failed_videos"]) == (2, 1)
    assert metrics["errors"]["missed"] >= 1
    assert metrics["video_map"]["0.5"] < 100


def test_text_only_needs_no_trained_model(run_evaluate, write_ucf101_dataset, tmp_path):
    root = write_ucf101_dataset(tmp_path, train=[0], test=[2, 3])
    metrics = run_evaluate("ucf101", root, model="jhmdb", text_only=True).metrics
    assert (metrics["model"], metrics["text_scored"]["classes"]) == ("jhmdb-text", ["Biking"])
    assert metrics["accuracy"] == 100
