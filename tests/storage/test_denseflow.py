import subprocess
import sys

import cv2
import numpy as np
import pytest

from tubeflow.errors import ConfigurationError
from tubeflow.storage.denseflow import quantize_denseflow, write_denseflow

FLOWS = np.random.default_rng(0).normal(scale=12, size=(3, 21, 30, 2)).astype(np.float32)


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_quantization_matches_denseflow():
    flow = np.array([-99, -20, -10, 0, 0.2, 10, 20, 99], np.float32)
    assert quantize_denseflow(flow, 20).tolist() == [0, 0, 64, 128, 129, 191, 255, 255]


def test_files_match_denseflow_names_and_opencv_pixels(tmp_path):
    directory = tmp_path / "class" / "video"
    assert write_denseflow(iter(FLOWS), directory, bound=20) == 3
    names = [f"flow_{axis}_0000{index}.jpg" for axis in "xy" for index in range(3)]
    assert list_file_names(directory) == names
    for name, flow in zip(names, [*FLOWS[..., 0], *FLOWS[..., 1]], strict=True):
        expected = cv2.imdecode(
            cv2.imencode(".jpg", quantize_denseflow(flow, 20))[1], cv2.IMREAD_UNCHANGED
        )
        assert np.array_equal(cv2.imread(directory / name, cv2.IMREAD_UNCHANGED), expected)


@pytest.mark.parametrize("invalid_flow", [FLOWS[0] * np.nan, FLOWS[0, ..., 0]])
def test_invalid_flow_leaves_no_files(tmp_path, invalid_flow):
    with pytest.raises(ConfigurationError, match="flow 1 must be"):
        write_denseflow([FLOWS[0], invalid_flow], tmp_path / "video")
    assert not list_file_names(tmp_path)


def test_killed_process_leaves_only_a_staging_directory_that_next_call_removes(tmp_path):
    script = (
        "import os, pathlib, sys; from tubeflow.storage.denseflow import write_denseflow;"
        "write_denseflow(map(os._exit, [9]), pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-P", "-c", script, tmp_path / "video"])
    assert [name[0] for name in list_file_names(tmp_path)] == ["."]
    write_denseflow(FLOWS, tmp_path / "video")
    assert list_file_names(tmp_path) == ["video"]


def test_non_empty_output_directory_is_rejected(tmp_path):
    (tmp_path / "img_00000.jpg").write_text("user data")
    with pytest.raises(ConfigurationError, match="already exists"):
        write_denseflow(FLOWS, tmp_path)
    assert list_file_names(tmp_path) == ["img_00000.jpg"]


@pytest.mark.parametrize("bound", [0, -1, float("nan")])
def test_bound_must_be_positive(tmp_path, bound):
    with pytest.raises(ConfigurationError, match="bound"):
        write_denseflow(FLOWS, tmp_path / "video", bound)
