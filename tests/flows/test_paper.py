"""The preset `paper`, at reduced width, in `train`, `evaluate` and `ablate`."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from tubeflow import flows
from tubeflow.errors import ConfigurationError
from tubeflow.networks.loading.model_card import read_card
from tubeflow.storage.datasets.jhmdb import JHMDB_LABELS

REDUCED_SETTINGS = [
    "network.width=0.03", "network.size=32", "network.frames=4", "network.parts_width=0.06",
    "network.parts_size=48", "parts.steps=40", "parts.batch=2", "parts.learning_rate=0.01",
    "training.steps=3", "training.batch=2", "testing.crops=1",
]  # fmt: skip
# The cyclist in the clips: neck, belly, face, then right and left shoulder, hip, elbow and so on.
KEYPOINTS = [
    (215, 75), (215, 105), (215, 60), (200, 75), (230, 75), (203, 125), (227, 125), (195, 100),
    (235, 100), (203, 160), (227, 160), (193, 120), (237, 120), (203, 190), (227, 190),
]  # fmt: skip


@pytest.fixture(scope="module")
def jhmdb_directory(tmp_path_factory, clip_paths):
    """Two classes, with a training and a test clip each, the same in all three splits."""
    root = tmp_path_factory.mktemp("jhmdb")
    (root / "splits").mkdir()
    mask = np.zeros((240, 320, 5), np.uint8)
    mask[50:195, 190:240] = 1
    keypoints = np.repeat(np.transpose(KEYPOINTS)[..., None], 5, 2)
    for label_index, action in enumerate(JHMDB_LABELS):
        for split in (1, 2, 3):
            split_text = "1.avi 1\n2.avi 2\n" if label_index < 2 else ""
            (root / f"splits/{action}_test_split{split}.txt").write_text(split_text)
        for clip_number in (1, 2) if label_index < 2 else ():
            (root / "videos" / action).mkdir(parents=True, exist_ok=True)
            shutil.copy(
                clip_paths[2 * label_index + clip_number],
                root / f"videos/{action}/{clip_number}.avi",
            )
            for name, arrays in (
                ("puppet_mask", {"part_mask": mask}),
                ("joint_positions", {"pos_img": keypoints}),
            ):
                (directory := root / name / action / str(clip_number)).mkdir(parents=True)
                savemat(directory / f"{name}.mat", arrays)
    return root


@pytest.fixture(scope="module")
def model_directory(
    prefect_api_url,
    session_cluster,
    shared_store_directory,
    clear_store,
    jhmdb_directory,
    tmp_path_factory,
):
    output_directory = tmp_path_factory.mktemp("paper") / "1"
    settings = [*REDUCED_SETTINGS, "network.sampling=consecutive+scattered"]
    flows.train(
        "jhmdb",
        jhmdb_directory,
        output_directory,
        clear_store(shared_store_directory),
        preset="paper",
        settings=settings,
        scheduler=session_cluster.address,
    )
    return output_directory


@pytest.fixture
def run_flow(model_directory, external_cluster, store_directory):
    return lambda flow, *arguments, **options: flow(
        *arguments, store=store_directory, scheduler=external_cluster.address, **options
    )


def test_train_uses_paper_schedule_and_writes_loss_curves(model_directory):
    card = read_card(model_directory)
    assert (card.training["optimiser"], card.training["drops"][:2]) == ("sgd", [2000, 4000])
    assert sorted(card.trained_on) == ["brush_hair/1", "catch/1"]
    losses = pd.read_csv(model_directory / "losses.csv")
    assert losses.groupby("network").size().tolist() == [40, 3, 3]
    assert (model_directory / "losses.svg").read_text().count("<polyline") == 3


def test_detection_uses_part_map_boxes_and_rejects_text_labels(
    run_flow, model_directory, jhmdb_directory, store_directory
):
    settings = [
        "link.start_score=0",
        "link.shortest_s=0",
        "link.no_action_weight=0",
        "people.min_confidence=0.1",
    ]
    metrics = run_flow(
        flows.evaluate, "jhmdb", jhmdb_directory, model=str(model_directory), settings=settings
    ).metrics
    detections = pd.read_parquet(store_directory / "detections")
    assert metrics["videos"] == 2 and set(detections.frame) == set(range(5))
    assert ((detections.x1 < 215) & (detections.x2 > 215)).any()
    with pytest.raises(ConfigurationError, match="text"):
        run_flow(flows.detect, jhmdb_directory / "videos", labels="walking", replace=True)


def test_evaluate_classifies_all_splits_and_detects_temporally(
    run_flow, model_directory, jhmdb_directory
):
    for split in "23":
        shutil.copytree(model_directory, model_directory.with_name(split), dirs_exist_ok=True)
    evaluate = partial(
        run_flow,
        flows.evaluate,
        "jhmdb",
        jhmdb_directory,
        model=str(model_directory.with_name("{split}")),
    )
    metrics = evaluate(task="classification", all_splits=True).metrics
    assert (metrics["videos"], len(metrics["splits"])) == (6, 3)
    assert list(metrics["link_accuracy"]) == ["pose", "flow", "rgb"]
    low_threshold_metrics = evaluate(task="temporal", settings=["testing.threshold=0.001"]).metrics
    high_threshold_metrics = evaluate(task="temporal", settings=["testing.threshold=0.999"]).metrics
    assert low_threshold_metrics["temporal_map"]["0.5"] >= 50
    assert high_threshold_metrics["temporal_map"]["0.5"] == 0


def test_ablate_writes_tables_and_caches_finished_rows(
    run_flow, model_directory, jhmdb_directory, store_directory, tmp_path
):
    for action in ("brush_hair", "catch"):
        (tmp_path / action).mkdir()
        for clip_number in "12":
            np.save(tmp_path / action / clip_number, np.ones((4, 240, 320, 2), "f2"))
    ablate = partial(
        run_flow,
        flows.ablate,
        "jhmdb",
        jhmdb_directory,
        preset="paper",
        test=True,
        tables=["links", "fusion", "truth"],
        grid=[f"network.true_flow={tmp_path}"],
        settings=[*REDUCED_SETTINGS, f"parts.model={model_directory}"],
    )
    summary = ablate()
    results = pd.read_csv(summary.report.with_name("results.csv"))
    assert results.groupby("table").size().to_dict() == {
        "links": 3,
        "fusion": 2,
        "truth": 3,
        "grid": 1,
    }
    assert results.video.notna().all() and "| `fc7` |" in summary.report.read_text()

    for checkpoint in store_directory.glob("training/chain-*.pt"):
        checkpoint.unlink()
    assert ablate().metrics == summary.metrics
    assert not list(store_directory.glob("training/chain-*.pt"))


def test_ablate_trains_default_preset_on_cached_clips(run_flow, jhmdb_directory):
    settings = ["training.steps=2", "training.batch=2", "people.max_people=1"]
    grid = ["network.fusion=chain,concatenation"]
    summary = run_flow(flows.ablate, "jhmdb", jhmdb_directory, grid=grid, settings=settings)
    assert [row["video"] is not None for row in summary.metrics["rows"]] == [True, True]
    assert "-fold1: 1 validation video\n" in summary.report.read_text()
