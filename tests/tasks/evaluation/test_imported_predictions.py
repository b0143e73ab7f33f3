"""The evaluation of imported tubes and detections against a user's ground truth."""

import logging

import pytest

from tubeflow.errors import DatasetError
from tubeflow.tasks.evaluation.benchmark import Benchmark
from tubeflow.tasks.evaluation.detection_metrics import evaluate_imported_results

HEADER = "video,tube_id,label,frame,x1,y1,x2,y2,score\n"


def format_tube(frames, label="wave", tube_id=0, box="60,10,100,90", score=0.9):
    return "".join(f"clip,{tube_id},{label},{frame},{box},{score}\n" for frame in frames)


@pytest.fixture
def evaluate_rows(tmp_path, make_video):
    """A function that returns the metrics of predicted rows on a video of 30 frames at 5 fps."""
    make_video(tmp_path / "videos/clip.mp4", rate=5)

    def evaluate_rows(ground_truth, predictions, protocol="ojla", is_linked=True):
        is_xml = ground_truth.startswith("<")
        truth_path, path = tmp_path / ("clip.xml" if is_xml else "truth.csv"), tmp_path / "p.csv"
        truth_path.write_text(ground_truth if is_xml else HEADER + ground_truth)
        path.write_text(HEADER + predictions)
        benchmark = Benchmark.load_test_split(
            str(truth_path), tmp_path / "videos", 1, protocol, False, False
        )
        paths = (path, None) if is_linked else (None, path)
        return evaluate_imported_results(benchmark, tmp_path / "store", *paths, []).metrics

    return evaluate_rows


@pytest.mark.parametrize(
    ("ground_truth", "message"),
    [
        (format_tube(range(200, 250)), r"clip\.mp4 has a box on frame 249, .* has 30 frames"),
        (format_tube(range(33)), "frame 32"),
        (format_tube(range(9), box="720,120,1200,1320"), r"clip\.mp4 .* \(720, 120, 1200, 1320\)"),
        (format_tube(range(9), box="120,20,200,180"), "outside the video's 160x96 pixels"),
    ],
    ids=["late", "overrun", "outside", "double-resolution"],
)
def test_ground_truth_outside_video_raises_dataset_error(evaluate_rows, ground_truth, message):
    with pytest.raises(DatasetError, match=message):
        evaluate_rows(ground_truth, format_tube(range(30)))


def test_ground_truth_may_overrun_video_slightly(evaluate_rows):
    box = "130,10,170,100"
    metrics = evaluate_rows(format_tube(range(32), box=box), format_tube(range(30), box=box))
    assert metrics["video_map"]["0.75"] == 100


def test_predictions_outside_annotated_frames_are_ignored(evaluate_rows):
    boxes = "".join(f'<box frame="{n}" xtl="60" ytl="10" xbr="100" ybr="90"/>' for n in (15, 24))
    ground_truth = (
        "<annotations><meta><job><start_frame>15</start_frame><stop_frame>24</stop_frame></job>"
        f'</meta><track label="wave">{boxes}</track></annotations>'
    )
    predictions = format_tube(range(5)) + format_tube(range(8, 30), tube_id=1, score=0.8)
    metrics = evaluate_rows(ground_truth, predictions)
    assert metrics["video_map"]["0.75"] == metrics["frame_map"]["0.75"] == 100


@pytest.mark.parametrize("is_linked", [True, False])
def test_label_without_ground_truth_is_reported_and_not_scored(evaluate_rows, caplog, is_linked):
    caplog.set_level(logging.INFO, "tubeflow")
    wave, sit = format_tube(range(30)), format_tube(range(20), "sit", 1, box="0,0,20,20")
    assert evaluate_rows(wave, wave + sit, is_linked=is_linked)["video_map"]["0.5"] == 100
    assert "no ground truth: the tubes of 'sit'" in caplog.text
    with pytest.raises(DatasetError, match="unknown label 'sit'"):
        evaluate_rows(wave, sit, is_linked=is_linked)


def test_detections_are_linked_at_the_videos_frame_rate(evaluate_rows):
    rows = format_tube(range(10, 16))
    assert evaluate_rows(rows, rows, is_linked=False)["video_map"]["0.5"] == 100


@pytest.mark.parametrize(("protocol", "expected"), [("multisports", 100), ("ojla", 50)])
def test_multisports_protocol_excludes_unevaluated_classes(evaluate_rows, protocol, expected):
    shot = format_tube(range(9), "basketball 2-point shot")
    metrics = evaluate_rows(shot + format_tube(range(9), "basketball save", 1), shot, protocol)
    assert metrics["video_map"]["0.5"] == metrics["frame_map"]["0.5"] == expected
