"""Real runs on damaged stores, replaced videos and object storage, with a model of no backbone."""

import os
import shutil
import tarfile
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from tubeflow import flows
from tubeflow.flows.runtime.store_run import StoreRun
from tubeflow.storage.filesystem import parse_location
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import SCHEMAS
from tubeflow.storage.video import compute_fingerprint
from tubeflow.tasks.reporting.store_status import format_store_status
from tubeflow.tasks.summary import VideosFailed


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).parents[1] / "compatibility/fixtures/d8184c3.tar.xz") as file:
        file.extractall(directory, filter="data")
    return directory


@pytest.fixture
def run_detect(prefect_api_url, external_cluster, release_directory):
    return partial(
        flows.detect, scheduler=external_cluster.address,
        model=str(release_directory / "models/paper"),
        settings=Store(release_directory / "stores/paper").settings["set"],
    )  # fmt: skip


@pytest.fixture
def videos(tmp_path, release_directory):
    ignore = shutil.ignore_patterns("empty.mp4")
    return shutil.copytree(release_directory / "videos", tmp_path / "videos", ignore=ignore)


def read_tables(root, dropped_columns=()):
    return {
        name: pd.read_parquet(str(root / name))
        .drop(columns=list(dropped_columns), errors="ignore")
        .to_json()
        for name in SCHEMAS
    }


def test_damaged_files_are_recomputed_or_named(run_detect, videos, tmp_path, external_cluster):
    root = tmp_path / "store"
    run_detect(videos, root)
    expected = read_tables(root)
    assert len(pd.read_parquet(root / "tubes"))
    (root / "detections/part-000000.parquet").write_bytes(b"")
    for path in root.glob("cues/*/*.h5"):
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert "1 files missing or corrupt, 2 videos" in format_store_status(Store(root))
    assert run_detect(videos / "clip.mp4", root).rescored == 2
    assert read_tables(root) == expected

    run_reprocess = partial(flows.reprocess, root, scheduler=external_cluster.address)
    (videos / "clip.mp4").unlink()
    (root / "tubes/part-000000.parquet").unlink()
    assert run_reprocess().linked == 2
    assert read_tables(root) == expected
    (root / "detections/part-000000.parquet").unlink()
    assert run_reprocess().rescored == 2
    assert read_tables(root) == expected
    (root / "embeddings/part-000000.parquet").unlink()
    with pytest.raises(VideosFailed) as error:
        run_reprocess()
    assert list(error.value.summary.failures) == ["clip.mp4"]
    assert "rows in embeddings were lost" in error.value.summary.failures["clip.mp4"]
    assert run_reprocess(prune=True).pruned == 1


def test_video_replaced_during_a_run_is_stored_under_its_new_fingerprint(
    run_detect, videos, tmp_path, monkeypatch
):
    path, update_videos = videos / "clip.mp4", StoreRun.update_videos

    def replace_and_update(run, jobs):
        shutil.copy(videos / "camera 2/left.avi", path)
        update_videos(run, jobs)

    monkeypatch.setattr(StoreRun, "update_videos", replace_and_update)
    assert run_detect(path, tmp_path / "store").computed == 1
    fingerprint = compute_fingerprint(path)
    assert Store(tmp_path / "store").records["clip.mp4"].fingerprint == fingerprint
    assert {path.name[:32] for path in tmp_path.glob("store/cues/*/*")} == {fingerprint}


def test_cue_budget_does_not_stop_a_run(run_detect, videos, tmp_path):
    settings = [*run_detect.keywords["settings"], "max_cues_gb=0.000001"]
    assert run_detect(videos / "clip.mp4", tmp_path / "store", settings=settings).computed == 1
    assert not list(tmp_path.glob("store/cues/*/*"))


@pytest.fixture
def s3_cluster(external_cluster, s3_server, tmp_path):
    """The external cluster, whose workers use `s3_server` and separate caches during the test."""

    def replace_environment(variables):
        os.environ.clear()
        os.environ.update(variables)

    client = external_cluster.client
    environments = client.run(lambda: dict(os.environ))
    for index, (address, environment) in enumerate(environments.items()):
        variables = s3_server.environment | {"XDG_CACHE_HOME": str(tmp_path / f"worker{index}")}
        client.run(replace_environment, environment | variables, workers=[address])
    yield external_cluster
    # With an empty XDG_CACHE_HOME, each worker would export the ONNX graphs again in a later test.
    for address, environment in environments.items():
        client.run(replace_environment, environment, workers=[address])


def test_s3_run_gives_the_tables_of_a_local_run(run_detect, videos, tmp_path, bucket, s3_cluster):
    for path in videos.rglob("*.*"):
        (bucket / f"videos/{path.relative_to(videos)}").write_bytes(path.read_bytes())
    run_detect(videos, tmp_path / "store")
    assert run_detect(f"{bucket}/videos/", f"{bucket}/store").computed == 2
    columns = "path", "stamp"
    assert read_tables(bucket / "store", columns) == read_tables(tmp_path / "store", columns)
    assert (bucket / "store/reports/detect-videos/report.html").exists()
    assert "done      2" in format_store_status(Store(bucket / "store"))

    (bucket / "videos/clip.mp4").send_request(lambda fs, key: fs.rm_file(key))
    summary = flows.reprocess(
        bucket / "store", settings=["link.start_score=0.001"], prune=True,
        scheduler=s3_cluster.address,
    )  # fmt: skip
    assert (summary.computed, summary.linked, summary.pruned) == (0, 1, 1)


def test_flow_parameters_omit_the_query_of_a_parsed_url():
    parameters = {"paths": [parse_location("https://example.invalid/a.mp4?sig=secret")]}
    assert "secret" not in repr(flows.detect.serialize_parameters(parameters))
    assert flows.detect.validate_parameters(parameters)["paths"] == parameters["paths"]
    assert flows.detect.parameters.required == ["paths"]
