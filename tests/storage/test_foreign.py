import tarfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.foreign import read_detections, read_tube_table, read_tubes
from tubeflow.storage.formats.video_names import match_videos
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import Detections, VideoRecord, VideoResult

LABELS = ("walk", "wave")
DETECTIONS_CSV = (
    "video,frame,x1,y1,x2,y2,label,score\n007,0,1.5,2,11,12,walk,0.5\n007,1,1,2,11,12,wave,0.25\n"
)
TUBES_CSV = (
    "video,tube_id,label,frame,x1,y1,x2,y2,score\nv,7,wave,4,0,0,9,9,0.5\nv,7,wave,3,1,1,9,9,1\n"
)


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="boxes.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_file


def assert_sample_detections(detections):
    assert detections.frames.tolist() == [0, 1]
    assert detections.boxes.tolist() == [[1.5, 2, 11, 12], [1, 2, 11, 12]]
    assert detections.scores.tolist() == [[0.5, 0], [0, 0.25]]


@pytest.mark.parametrize(
    "text",
    [
        DETECTIONS_CSV,
        "\ufeff" + DETECTIONS_CSV.replace("\n", "\r\n"),
        DETECTIONS_CSV.replace(",", ";").replace(".", ","),
        DETECTIONS_CSV.replace(",", "\t"),
        "Boxes of Monday\n\n"
        + DETECTIONS_CSV.replace(",", ", ").replace("frame", "Frame ")
        + ",,,\n\n",
        DETECTIONS_CSV.replace("walk", "0").replace("wave", "1"),
        'video,frame,x1,y1,x2,y2,scores\n007,0,1.5,2,11,12,"[0.5, 0]"\n007,1,1,2,11,12,[0. 0.25]\n',
        "video,frame,x1,y1,x2,y2,score_wave,score_walk\n007,0,1.5,2,11,12,0,.5\n007,1,1,2,11,12,.25,0",
    ],
)
def test_read_detections_accepts_csv_layouts_and_dialects(write_file, text):
    assert_sample_detections(read_detections(write_file(text), LABELS).videos["007"])


def test_read_detections_infers_labels_by_default(write_file):
    assert read_detections(write_file(DETECTIONS_CSV)).labels == LABELS
    with pytest.raises(DatasetError, match="row 3: label 'Walk' is another spelling of 'walk'"):
        read_detections(write_file(DETECTIONS_CSV.replace("wave", "Walk")))


def test_read_detections_reads_parquet_score_lists(write_file, tmp_path):
    table = pd.read_csv(write_file(DETECTIONS_CSV)).drop(columns=["video", "label", "score"])
    table.assign(scores=[[0.5, 0], [0, 0.25]], no_action=0.5).to_parquet(tmp_path / "clip.parquet")
    detections = read_detections(tmp_path / "clip.parquet").videos["clip"]
    assert_sample_detections(detections)
    assert detections.no_action.tolist() == [0.5, 0.5]


def test_read_detections_reads_yowo_directory_or_archive(write_file, tmp_path):
    write_file("1 0.5 1.5 2 11 12\n", "yowo/walk_a_1_00001.txt")
    write_file("2 0.25 1 2 11 12\n", "yowo/walk_a_1_00002.txt")
    write_file("", "yowo/walk_a_1_00003.txt")
    with tarfile.open(tmp_path / "yowo.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "yowo", "yowo")
    for name in ("yowo", "yowo.tar.gz"):
        assert_sample_detections(read_detections(tmp_path / name, LABELS).videos["walk_a_1"])
    write_file("1 0.5 1 2 11 12\n3 0.5 1 2 11 12\n", "yowo/walk_a_1_00003.txt")
    with pytest.raises(DatasetError, match=r"walk_a_1_00003.txt, row 2: unknown label '3'"):
        read_detections(tmp_path / "yowo", LABELS)


def test_read_detections_converts_mot_to_zero_based(write_file, tmp_path):
    file = write_file("2,-1,11,21,30,40,0.5,-1,-1,-1\n", "street/det/det.txt")
    for path in (file, tmp_path / "street", tmp_path):
        imported = read_detections(path)
        detections = imported.videos["street"]
        assert imported.labels == ("person",)
        assert (detections.frames.tolist(), detections.boxes.tolist()) == ([1], [[10, 20, 40, 60]])


def test_store_import_reorders_labels_and_preserves_cuts(tmp_path):
    tube = Tube(0, 1.0, 0, np.tile([0, 0, 10, 10], (10, 1)), np.ones(10))
    boxes, scores = [[1.5, 2, 11, 12], [1, 2, 11, 12]], [[0, 0.5], [0.25, 0]]
    record = VideoRecord("v", frames=10, fps=25, labels=LABELS[::-1])
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results(
            [VideoResult(record, Detections([0, 1], boxes, scores, shot=[0, 1]), [tube])]
        )
    detections = read_detections(tmp_path / "detections", LABELS).videos["v"]
    assert_sample_detections(detections)
    assert detections.cut_frames == [1]
    assert read_tubes(tmp_path, LABELS) == {"v": [replace(tube, label=1)]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1,1,2,11", "1,nan,2,11", "row 3: x1 is 'nan'"),
        ("0.25", "", "row 3: score is missing"),
        ("0.25", "25", "row 3: score 25 is not between 0 and 1"),
        ("1.5,2,11", "15,2,11", "row 2: box .* is inverted"),
        ("wave", "wove", "row 3: unknown label 'wove'"),
        ("007,1,", "007,1.5,", "row 3: frame 1.5 is not a whole number"),
        ("label,score", "kind,scores", "row 2: 1 scores, but there are 2 labels"),
        ("label", "kind", "row 2: 1 score and no label"),
        ("x2", "w", "has no column x2"),
        ("y2", "x2", "two columns for x2"),
        ("0.25", "0,25", "cannot be read as CSV.* line 3"),
    ],
)
def test_invalid_row_error_includes_file_and_row(write_file, old, new, message):
    with pytest.raises(DatasetError, match=rf"boxes\.csv.*{message}"):
        read_detections(write_file(DETECTIONS_CSV.replace(old, new)), LABELS)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "txt", "tar.gz", "mat", "xlsx"])
@pytest.mark.parametrize("text", ["", "invalid content"])
def test_corrupt_file_error_includes_file_name(write_file, suffix, text):
    with pytest.raises(DatasetError, match=f"broken.{suffix}"):
        read_detections(write_file(text, f"broken.{suffix}"))


def test_read_tube_table_sorts_frames_and_averages_scores(write_file):
    labels, tubes_by_video = read_tube_table(write_file(TUBES_CSV.replace("\nv,", "\n'=v,")))
    (tube,) = tubes_by_video["=v"]
    assert (labels, tube.start_frame, tube.score, tube.actor_id) == (("wave",), 3, 0.75, 7)
    assert tube.boxes[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("wave,3", "two boxes"),
        ("wave,6", "no box on the previous frame"),
        ("walk,4", "another label"),
    ],
)
def test_invalid_tube_error_includes_row(write_file, new, message):
    with pytest.raises(DatasetError, match=f"row [23]: .*{message}"):
        read_tubes(write_file(TUBES_CSV.replace("wave,4", new)), LABELS)


def test_read_tubes_reads_ojla_matlab_format(tmp_path):
    boxes = {"bxs": np.array([[200, 10, 100, 20]], np.uint8)}
    video = {"videoName": "v", "score": 0.5, "class": 2, "framenr": {"fnr": 5}, "boxes": boxes}
    savemat(tmp_path / "tubes.mat", {"xmld": video})
    (tube,) = read_tubes(tmp_path / "tubes.mat", LABELS)["v"]
    assert (tube.label, tube.start_frame, tube.boxes.tolist()) == (1, 4, [[200, 10, 301, 31]])


def test_match_videos_resolves_path_suffixes():
    names = ["run/a", "run/b", "run/c", "run/d", "sit/d"]
    imported = {"a": 1, "run_b": 2, "C:\\clips\\run\\c.avi": 3, "sit/d": 4, "e": 5}
    assert match_videos(imported, names) == {"run/a": 1, "run/b": 2, "run/c": 3, "sit/d": 4}
    imported = {"a/1.mp4": 1, "b/1.mp4": 2, "x/y/2": 3, "3.mov": 4}
    names = ["a/1.mp4", "w/x/y/2.mov", "3.mov", "3.mp4"]
    assert match_videos(imported, names) == {"a/1.mp4": 1, "w/x/y/2.mov": 3, "3.mov": 4}
    names = ["run/a", "run/d", "sit/d"]
    for keys, message in (["d"], "could be"), (["a", "run_a"], "Both"), (["e"], "No video name"):
        with pytest.raises(DatasetError, match=message):
            match_videos(dict.fromkeys(keys), names)


@pytest.mark.parametrize(
    ("imported_name", "expected_name"),
    [
        ("day2/clip", "day1/clip.mp4"),
        ("/data/day2/clip.mp4", "day1/clip.mp4"),
        ("b/day1/clip", "a/day1/clip"),
        ("take.cam2", "take.cam1"),
    ],
)
def test_match_videos_rejects_different_paths(imported_name, expected_name):
    with pytest.raises(DatasetError, match="No video name matches"):
        match_videos({imported_name: 1}, [expected_name])


@pytest.mark.parametrize("suffix", ["", " 0.9", " 0.9 1", " 0.9" + " 0.5" * 51])
@pytest.mark.parametrize("name", ["labels", "labels/clip_1.txt"])
def test_ultralytics_labels_are_rejected_by_name(write_file, tmp_path, suffix, name):
    write_file(f"1 0.5 0.4 0.25 0.5{suffix}\n", "labels/clip_1.txt")
    with pytest.raises(DatasetError, match="Ultralytics YOLO labels"):
        read_detections(tmp_path / name)


def test_normalized_boxes_are_rejected(write_file):
    with pytest.raises(DatasetError, match="normalized boxes"):
        read_detections(write_file("frame,x1,y1,x2,y2,score\n0,0.1,0.2,0.5,1.02,0.9\n"))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [((2.4, -0.3), (0.917, 0.426)), ((80, 20), (1, 0.25)), ((-1, -1), (1, 1)), ((1, 0), (1, 0))],
)
def test_mot_scores_are_rescaled_in_order(write_file, scores, expected):
    path = write_file("".join(f"1,-1,5,5,40,90,{score},-1,-1,-1\n" for score in scores), "a.txt")
    assert read_detections(path).videos["a"].scores[:, 0] == pytest.approx(expected, abs=0.001)


def test_frame_rate_is_read_from_seqinfo_or_timestamps(write_file):
    write_file("[Sequence]\nframeRate=14\n", "street/seqinfo.ini")
    path = write_file("1,-1,5,5,40,90,0.5\n", "street/det/det.txt")
    assert read_detections(path).frame_rates == {"street": 14}
    rows = [f"{frame},0,0,9,9,1,{frame / 50 + 60 * (frame > 5)}" for frame in range(0, 20, 2)]
    path = write_file("\n".join(["frame,x1,y1,x2,y2,score,start_s", *rows]))
    assert read_detections(path).frame_rates == {"boxes": 50}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("video", "video_id"),
        ("video", "Video Name"),
        ("frame", "frameIndex"),
        ("x1,y1,x2,y2", "x_min,y_min,x_max,y_max"),
        ("label", "class_id"),
        ("score", "prob"),
    ],
)
def test_column_aliases_are_recognized(write_file, old, new):
    assert_sample_detections(
        read_detections(write_file(DETECTIONS_CSV.replace(old, new))).videos["007"]
    )


@pytest.mark.parametrize("name", ["score_threshold", "score_raw", "class_id", "camera"])
def test_extra_column_is_ignored_beside_video_label_and_score(write_file, name):
    text = DETECTIONS_CSV.replace("\n", ",0.7\n").replace("score,0.7", f"score,{name}")
    imported = read_detections(write_file(text))
    assert imported.labels == LABELS
    assert_sample_detections(imported.videos["007"])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("recording", "aabb", "no column .* unrecognized column 'recording'"),
        ("camera_id", "1122", "unrecognized column 'camera_id'"),
        ("behaviour", "wwww", "no column label, .* 'behaviour'"),
        ("score_raw", "1111", "both score and score_raw"),
    ],
)
def test_column_that_may_name_videos_or_classes_is_not_ignored(write_file, name, values, message):
    rows = [f"{index % 2},0,0,9,9,0.5,{value}" for index, value in enumerate(values)]
    with pytest.raises(DatasetError, match=message):
        read_detections(write_file("\n".join([f"frame,x1,y1,x2,y2,score,{name}", *rows])))


def test_extra_labels_are_appended_unless_misspelled(write_file):
    path = write_file(DETECTIONS_CSV)
    assert read_detections(path, ["wave"], allow_extra_labels=True).labels == ("wave", "walk")
    with pytest.raises(DatasetError, match="'walk' is another spelling of 'Walk'"):
        read_detections(path, ["Walk"], allow_extra_labels=True)


def test_quoted_thousands_separator_does_not_shift_mot_fields(write_file):
    with pytest.raises(DatasetError, match=r"row 1: x is '1,359\.1'"):
        read_detections(write_file('1,1,"1,359.1",413,120,362,0.9,-1,-1,-1\n', "a.txt"))


def test_equivalent_spellings_name_one_video_label_and_actor(write_file):
    text = TUBES_CSV.replace("v,7,wave,4", "caf\u00e9,7,wave\0,4").replace("\nv,", "\ncafe\u0301,")
    labels, tubes_by_video = read_tube_table(write_file(text.replace(",7,", ",7.0,")))
    (tube,) = tubes_by_video["caf\u00e9"]
    assert (labels, len(tube.boxes), tube.actor_id) == (("wave",), 2, 7)
