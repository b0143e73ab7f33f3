"""The Python examples in the documentation of commit d8184c3 still run, unedited."""

import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ojla
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoResult

EXAMPLES = tomllib.loads((Path(__file__).parent / "fixtures/doc_examples.toml").read_text("utf-8"))
FRAME_COUNT = 40
BOXES = np.arange(FRAME_COUNT, dtype=np.float32)[:, None] * (1, 0, 1, 0) + (10, 20, 60, 120)
SCORES = np.tile(np.float32([0.0, 0.9]), (FRAME_COUNT, 1))


@pytest.fixture(autouse=True)
def working_directory(release_directory, monkeypatch):
    """The current directory, with `videos/clip.mp4` and `tubeflow-store/`."""
    shutil.move(release_directory / "stores/paper", release_directory / "tubeflow-store")
    monkeypatch.chdir(release_directory)
    return release_directory


def run_examples(examples, **variables):
    """Run examples in one namespace, which starts with `variables`, and return it."""
    for example in examples:
        exec(example, variables)
    return variables


def test_readme_example(capsys):
    assert len(run_examples(EXAMPLES["README"])["tubes"]) == 40
    assert "stop_s" in capsys.readouterr().out


def test_store_examples():
    variables = run_examples(EXAMPLES["store"])
    tube = variables["tube"]
    assert variables["boxes"].frame.tolist() == list(range(tube.start_frame, tube.stop_frame))
    assert variables["seconds"].shape == (2, 1)
    assert len(variables["pairs"]) > 0
    assert list(variables["scores"].columns) == ["golf", "walk"]
    assert list(variables["failed"].index) == ["empty.mp4"]
    assert variables["flow"].shape == (10, 240, 320, 2)


def test_reports_example(working_directory):
    with Store.open_for_writing("tubeflow-store") as store:
        store.commit_results(
            VideoResult(replace(record, path=str(working_directory / "videos" / record.video)))
            for record in store.records.values()
        )
    run_examples(EXAMPLES["reports"])
    sheets = [Image.open(path).convert("RGB") for path in working_directory.glob("sheet-*.jpg")]
    assert len(sheets) == 2


def test_flow_examples(working_directory):
    random = np.random.default_rng(0)
    rgb = random.integers(256, size=(3, 32, 48, 3), dtype=np.uint8)
    variables = run_examples(EXAMPLES["flow"], rgb=rgb, gray_frames=list(rgb[..., 0].copy()))
    assert variables["flow"].shape == (2, 32, 48, 2)
    assert variables["field"].shape == (32, 48, 2)
    assert len(list(working_directory.glob("flow/my_video/flow_?_0000?.jpg"))) == 4


def test_linking_examples():
    saved_tubes = []
    variables = run_examples(
        EXAMPLES["linking"], frames=np.arange(FRAME_COUNT), boxes=BOXES, scores=SCORES,
        detector=zip(BOXES[:, None], SCORES[:, None], strict=True), save=saved_tubes.extend,
    )  # fmt: skip
    assert variables["live"].label == 1
    assert [
        (tube.label, tube.start_frame, tube.stop_frame)
        for tube in (variables["tube"], *saved_tubes)
    ] == [(1, 0, FRAME_COUNT)] * 2


def test_scoring_example():
    tubes = {"clip.mp4": [ojla.Tube(0, 0.9, 0, BOXES, SCORES[:, 1])]}
    result = run_examples(EXAMPLES["scoring"], truth=tubes, found=tubes)["result"]
    assert result.video_map["0.5"] == result.frame_map["0.5"] == pytest.approx(100)


def test_detect_video_example():
    result = run_examples(EXAMPLES["commands"][:1])["found"]
    assert result.labels == ("riding a bicycle", "walking")
    assert {"tube_id", "label", "score"} <= set(result.tubes.columns)
    assert {"frame", "x1"} <= set(result.boxes.columns) & set(result.detections.columns)


def test_prefect_flow_example(working_directory, run_python):
    shutil.rmtree("videos/camera 2")
    Path("videos/empty.mp4").unlink()
    Path("example.py").write_text(EXAMPLES["commands"][1], "utf-8")
    assert "Name: count" in run_python("example.py", cwd=working_directory)
    assert Store("results").records["clip.mp4"].status == "done"
