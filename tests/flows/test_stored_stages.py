"""Real runs that reuse stored tracks and embeddings, import person boxes, or follow an upgrade."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pandas as pd
import pytest

from tubeflow import flows
from tubeflow.errors import DatasetError
from tubeflow.flows.runtime.store_run import StoreRun
from tubeflow.networks.loading import model_card
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import DATA_TABLES
from tubeflow.tasks.reporting.store_status import format_store_status
from tubeflow.tasks.summary import VideosFailed


@pytest.fixture
def bind_flow(prefect_api_url, external_cluster, store_directory):
    return lambda flow: partial(flow, store=store_directory, scheduler=external_cluster.address)


def read_video_rows(root, video):
    store = Store(root)
    return {
        name: store.read_table(name, [store.records[video]]).drop_columns("video")
        for name in DATA_TABLES
    }


def test_other_labels_are_scored_without_the_video_files(
    bind_flow, video_directory, store_directory, short_clip_settings
):
    detect, reprocess = bind_flow(flows.detect), bind_flow(flows.reprocess)
    summary = detect(video_directory, model="jhmdb", settings=short_clip_settings)
    assert "reaches the limit of 1 people" in summary.warnings["a/clip.avi"]
    for text in (str(summary), format_store_status(Store(store_directory))):
        assert "Warning: a/clip.avi: Frame 0" in text
    expected = read_video_rows(store_directory, "a/clip.avi")
    assert all(expected.values())

    shutil.copy(video_directory / "a/clip.avi", video_directory / "linked.avi")
    assert detect(video_directory).linked == 1
    assert read_video_rows(store_directory, "linked.avi") == expected
    shutil.copy(video_directory / "a/clip.avi", video_directory / "scored.avi")
    summary = detect(video_directory, labels="riding a bicycle", replace=True)
    assert (summary.computed, summary.rescored) == (0, 4)
    assert set(pd.read_parquet(store_directory / "tubes").label) == {"riding a bicycle"}

    shutil.rmtree(video_directory)
    assert reprocess(labels="", replace=True).rescored == 4
    for video in ("a/clip.avi", "linked.avi", "scored.avi"):
        assert read_video_rows(store_directory, video) == expected
    digests = set(pd.read_parquet(store_directory / "videos").model_digest)
    assert digests == {model_card.read_card("jhmdb").digest}


def test_store_remembers_each_videos_person_boxes(
    bind_flow, video_directory, store_directory, tmp_path, clip_paths
):
    detect, reprocess = bind_flow(flows.detect), bind_flow(flows.reprocess)

    def write_boxes(file_name, actor_ids):
        rows = [
            f"{video},{frame},{actor_id},190,50,240,195\n"
            for video, actor_id in actor_ids.items()
            for frame in (0, 4)
        ]
        (tmp_path / file_name).write_text("video,frame,actor_id,x1,y1,x2,y2\n" + "".join(rows))
        return tmp_path / file_name

    def read_actor_ids():
        return dict(pd.read_parquet(store_directory / "tracks")[["video", "actor_id"]].to_numpy())

    with pytest.raises(DatasetError):
        detect(video_directory, person_boxes=write_boxes("other.csv", {"other": 1}))
    all_boxes = write_boxes("all.csv", {"a/clip": 7, "b/clip": 8})
    detect(video_directory, model="jhmdb", person_boxes=all_boxes)
    detect(video_directory / "b/clip.avi", person_boxes=write_boxes("b.csv", {"b/clip": 9}))
    assert reprocess().unchanged == 2
    assert read_actor_ids() == {"a/clip.avi": 7, "b/clip.avi": 9}

    shutil.copy(clip_paths[2], video_directory / "new.avi")
    with pytest.raises(VideosFailed) as error:
        reprocess()
    assert "all.csv has no boxes for this video" in error.value.summary.failures["new.avi"]
    write_boxes("all.csv", {"a/clip": 7, "new": 5})
    write_boxes("b.csv", {"b/clip": 10})
    assert "stale     1" in format_store_status(Store(store_directory))
    assert reprocess().computed == 2

    all_boxes.unlink()
    assert reprocess(labels="cycling", replace=True).rescored == 3
    assert detect(video_directory / "b/clip.avi", person_boxes="").computed == 1
    assert read_actor_ids().items() >= {"a/clip.avi": 7, "new.avi": 5}.items()
    assert read_actor_ids()["b/clip.avi"] != 10


def test_scheduled_flows_complete_after_a_shipped_model_changes(
    bind_flow, write_ucf101_dataset, store_directory, short_clip_settings, tmp_path, monkeypatch
):
    root = write_ucf101_dataset(tmp_path / "ucf101", train=[], test=[0])
    evaluate = partial(bind_flow(flows.evaluate), "ucf101", root, settings=short_clip_settings)
    directory = shutil.copytree(model_card.read_card("ucf101").directory, tmp_path / "old/ucf101")
    card = json.loads((directory / "card.json").read_text())
    card["labels"][-1], card["labels"][-2] = card["labels"][-2:]
    card["settings"].append("link.potts=0.7")
    (directory / "card.json").write_text(json.dumps(card))
    earlier_digest = model_card.read_card(directory).digest
    build_context = StoreRun.build_stage_context

    def build_context_with_model_location(*arguments):
        return replace(build_context(*arguments), model_location=directory)

    with monkeypatch.context() as patch:
        patch.setattr(model_card, "_SHIPPED_MODELS_DIRECTORY", directory.parent)
        # The workers have the current version, so they load the earlier one from its directory.
        patch.setattr(StoreRun, "build_stage_context", build_context_with_model_location)
        expected_metrics = evaluate().metrics
    [video] = Store(store_directory).records
    expected_rows = read_video_rows(store_directory, video)

    for summary in (bind_flow(flows.reprocess)(), evaluate()):
        assert (summary.unchanged, summary.outdated) == (1, 1)
        assert read_video_rows(store_directory, video) == expected_rows
    assert summary.metrics["video_ap"] == expected_metrics["video_ap"]
    assert summary.metrics["model_digests"] == [earlier_digest]
    assert "Outdated  1 video" in format_store_status(Store(store_directory))

    summary = evaluate(replace=True)
    assert (summary.computed, summary.rescored) == (0, 1)
    assert summary.metrics["model_digests"] == [model_card.read_card("ucf101").digest]
    assert "Outdated" not in format_store_status(Store(store_directory))
