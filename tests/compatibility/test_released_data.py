"""The stores (format 1) and models (format 2) of commit d8184c3 remain usable."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import tubeflow
from tubeflow.networks.loading.model_card import read_card
from tubeflow.networks.loading.model_loader import load_model
from tubeflow.storage.store import Store
from tubeflow.storage.store.cue_files import find_newest_cue, open_cue
from tubeflow.storage.store.schemas import SCHEMAS
from tubeflow.storage.video import Source
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.preprocessing.cue_extractor import extract_cues
from tubeflow.tasks.reporting.store_status import format_store_status

#: What commit d8184c3 read from each store, with each array as "dtype shape hash".
STORE_CONTENTS = json.loads((Path(__file__).parent / "fixtures/store_contents.json").read_bytes())
RESULT_TABLES = ("detections", "boxes", "tubes")
FINISHED_VIDEOS = ("clip.mp4", "camera 2/left.avi")


def assert_fields_equal(instance, expected_fields):
    for name, expected in expected_fields.items():
        value = getattr(instance, name)
        if isinstance(value, np.ndarray):
            digest = hashlib.sha256(value.tobytes()).hexdigest()[:16]
            value = f"{value.dtype} {value.shape} {digest}"
        assert (list(value) if isinstance(value, tuple) else value) == expected, name


def test_every_record_detection_and_tube_is_read_unchanged(store_directory, preset):
    store = Store(store_directory)
    tubes = store.read_tubes(store.records.values())
    assert set(store.records) == {*FINISHED_VIDEOS, "empty.mp4"}
    for video, expected in STORE_CONTENTS[preset].items():
        record = store.records[video]
        assert_fields_equal(record, expected["record"])
        assert_fields_equal(store.read_detections(record), expected["detections"])
        for tube, expected_tube in zip(tubes[video], expected["tubes"], strict=True):
            assert_fields_equal(tube, expected_tube)


@pytest.mark.parametrize("table_name", [*RESULT_TABLES, "videos"])
def test_every_row_and_column_is_read_unchanged(store_directory, table_name):
    expected = pq.read_table(store_directory / table_name)
    store = Store(store_directory)
    assert len(expected) > 0
    for records in (None, store.records.values()):
        rows = store.read_table(table_name, records).select(expected.column_names)
        assert rows.to_pylist() == expected.to_pylist()


def test_reading_does_not_change_the_store(store_directory, read_file_versions):
    versions = read_file_versions(store_directory)
    store = Store(store_directory)
    assert {record.tracks_key for record in store.records.values()} == {""}
    assert not any(store.read_tracks(store.records.values()).values())
    assert len(store.read_table("embeddings")) == 0
    assert read_file_versions(store_directory) == versions


@pytest.mark.parametrize("preset", ["default"])
def test_migration_preserves_every_row_after_a_crash_at_any_step(
    store_directory, tmp_path, monkeypatch
):
    shutil.rmtree(store_directory / "cues")
    tables = {name: pd.read_parquet(store_directory / name) for name in (*RESULT_TABLES, "videos")}
    settings, snapshots, fsync = Store(store_directory).settings, [], os.fsync

    def copy_store_and_fsync(descriptor):
        snapshots.append(shutil.copytree(store_directory, tmp_path / str(len(snapshots))))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copy_store_and_fsync)
        with Store.open_for_writing(store_directory):
            pass
    assert len(snapshots) > 5
    for root in (*snapshots, store_directory):
        for name, rows in tables.items():
            pd.testing.assert_frame_equal(pd.read_parquet(root / name)[rows.columns], rows)
        with Store.open_for_writing(root) as store:
            assert store.settings == settings
        assert json.loads((root / "store.json").read_text()) == {"format": 2, "settings": settings}
        for name, schema in SCHEMAS.items():
            assert list(pd.read_parquet(root / name).columns) == schema.names
        for name, rows in tables.items():
            pd.testing.assert_frame_equal(pd.read_parquet(root / name)[rows.columns], rows)


def test_every_cue_is_readable_until_it_is_truncated(store_directory):
    store = Store(store_directory)
    for video in FINISHED_VIDEOS:
        for kind, shape in (("flow", (10, 240, 320, 2)), ("parts", (10, 240, 320))):
            path = find_newest_cue(store.cues_directory, store.records[video].fingerprint, kind)
            with open_cue(path) as reader:
                assert reader[:].shape == shape
                assert reader.frames.tolist() == list(range(10))
            with path.open("r+b") as file:
                file.seek(path.stat().st_size // 2)
                file.truncate()
            assert open_cue(path) is None and not path.exists()


def test_detect_computes_nothing_until_replace_adds_tracks(
    release_directory, store_directory, model_directory, run_python, read_file_versions
):
    """The stored paths do not exist, so the run must also recognize the videos by content."""
    with Store.open_for_writing(store_directory):  # The migration rewrites `detections`.
        pass
    directories = [store_directory / name for name in (*RESULT_TABLES, "cues")]
    versions = read_file_versions(*directories)
    output = run_python(
        "-m", "tubeflow", "detect", "videos", "--store", store_directory,
        "--model", model_directory, "--workers", "1", cwd=release_directory,
    )  # fmt: skip
    assert "0 computed, 2 up to date, 1 known" in output
    assert read_file_versions(*directories) == versions
    assert {video: record.path for video, record in Store(store_directory).records.items()} == {
        video: str(release_directory / "videos" / video)
        for video in (*FINISHED_VIDEOS, "empty.mp4")
    }
    digests = {Store(store_directory).records[video].model_digest for video in FINISHED_VIDEOS}
    assert digests == {read_card(model_directory).digest}
    if model_directory.name == "paper":
        output = run_python(
            "-m", "tubeflow", "reprocess", "--replace", "--store", store_directory,
            "--workers", "1", cwd=release_directory,
        )  # fmt: skip
        assert "2 computed" in output
        assert set(pd.read_parquet(store_directory / "embeddings").video) == {*FINISHED_VIDEOS}
        assert "Tracks " not in format_store_status(Store(store_directory))


def test_model_loads_and_stored_cues_are_reused(
    release_directory, store_directory, model_directory, read_file_versions
):
    store = Store(store_directory)
    settings = RunConfig.load_for_store(store, str(model_directory), [], replace=False).settings
    versions = read_file_versions(store.cues_directory)
    source = Source("clip.mp4", release_directory / "videos/clip.mp4")
    extract_cues(source, load_model(model_directory, "cpu"), settings, store.cues_directory)
    assert read_file_versions(store.cues_directory) == versions


@pytest.mark.parametrize("preset", ["paper"])  # its scores depend on no pretrained backbone
@pytest.mark.parametrize("video", FINISHED_VIDEOS)
def test_model_reproduces_stored_scores(release_directory, store_directory, model_directory, video):
    store = Store(store_directory)
    path = release_directory / "videos" / video
    result = tubeflow.detect_video(path, model_directory, store.settings["set"])
    expected_scores = store.read_detections(store.records[video]).scores
    scores = np.stack(result.detections.scores)
    np.testing.assert_allclose(scores.mean(axis=0), expected_scores.mean(axis=0), atol=5e-4)
