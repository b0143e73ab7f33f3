import shutil
from functools import partial
from pathlib import Path

import h5py
import pandas as pd
import pytest
from PIL import Image

from tubeflow import flows
from tubeflow.tasks.summary import VideosFailed


@pytest.fixture
def run_extract(prefect_api_url, external_cluster, store_directory):
    return partial(flows.extract, store=store_directory, scheduler=external_cluster.address)


def read_mtimes(directory, pattern):
    return {path: path.stat().st_mtime_ns for path in directory.rglob(pattern)}


def test_cues_have_the_requested_size_and_are_cached(run_extract, video_directory, store_directory):
    run_extract(video_directory / "a", size=120)
    initial_mtimes = read_mtimes(store_directory, "*.h5")
    run_extract(video_directory, size=120)
    assert initial_mtimes.items() < read_mtimes(store_directory, "*.h5").items()
    index = pd.read_parquet(store_directory / "extracted.parquet")
    assert sorted(index.video) == ["a/clip.avi", "b/clip.avi"]
    with h5py.File(index.flow[0]) as flow, h5py.File(index.parts[0]) as parts:
        assert flow["data"].shape == (5, 120, 160, 2)
        assert parts["data"].shape == (5, 120, 160)


def test_denseflow_export_resumes_and_detects_stale_output(run_extract, video_directory, tmp_path):
    output_directory = tmp_path / "flow"
    shutil.copy(video_directory / "a/clip.avi", video_directory / "a/clip.mkv")
    run_extract(video_directory, denseflow=output_directory)
    initial_mtimes = read_mtimes(output_directory, "*.jpg")
    directories = {path.parent.relative_to(output_directory) for path in initial_mtimes}
    assert directories == {Path("a/clip.avi"), Path("a/clip.mkv"), Path("b/clip")}
    assert len(initial_mtimes) == 3 * 4 * 2
    run_extract(video_directory, denseflow=output_directory)
    assert read_mtimes(output_directory, "*.jpg") == initial_mtimes

    run_extract(video_directory / "a/clip.avi", denseflow=output_directory)
    run_extract(video_directory / "a/clip.avi", denseflow=output_directory, size=60)
    assert Image.open(output_directory / "clip/flow_x_00000.jpg").size == (80, 60)
    with pytest.raises(VideosFailed):
        run_extract(video_directory / "b/clip.avi", denseflow=output_directory)
    run_extract(video_directory / "b/clip.avi", denseflow=output_directory, replace=True)
    assert Image.open(output_directory / "clip/flow_x_00000.jpg").size == (320, 240)
