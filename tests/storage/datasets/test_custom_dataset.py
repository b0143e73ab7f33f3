"""Custom data sets: CVAT exports, tube tables and ACT pickles."""

import pickle
import shutil
import zipfile
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.video import read_frames

HEADER = "video,tube_id,label,frame,x1,y1,x2,y2\n"


def format_box(frame, x=10, **attributes):
    fields = {"frame": frame, "xtl": x, "ytl": 20, "xbr": x + 30, "ybr": 60, **attributes}
    return "<box " + " ".join(f'{name}="{value}"' for name, value in fields.items()) + "/>"


def write_cvat_xml(path, meta, tracks):
    path.write_text(f"<annotations><meta>{meta}</meta>{tracks}</annotations>")
    return path


def get_tube_intervals(example):
    return [(tube.label, tube.start_frame, tube.stop_frame) for tube in example.tubes]


def test_load_dataset_reads_real_cvat_and_multisports_files(data, tmp_path):
    dataset = load_dataset(data / "formats/cvat/sample_video.xml", tmp_path)
    assert dataset.labels == ("car", "person")
    assert get_tube_intervals(dataset.test[0]) == [(1, 0, 5), (0, 0, 3), (0, 4, 5)]
    dataset = load_dataset(data / "formats/multisports/gt.pkl", tmp_path)
    assert len(dataset.labels) == 66 and not dataset.train
    tube = dataset.test[0].tubes[0]
    assert (tube.label, tube.start_frame) == (10, 287)
    assert tube.boxes[0].tolist() == [562, 361, 657, 601]


def test_cvat_tracks_are_split_interpolated_and_scaled(tmp_path, make_video):
    make_video(tmp_path / "day 1/Café.MP4")
    size = "<original_size><width>320</width><height>192</height></original_size>"
    boxes = (
        format_box(2) + format_box(4, 20) + format_box(5, outside=1) + format_box(8, rotation=90)
    )
    path = write_cvat_xml(
        tmp_path / "annotations.xml",
        f"<task><name>batch 7</name><source>cafe\u0301.mp4</source>{size}</task>",
        f'<track id="0" label="wave">{boxes}</track>',
    )
    with zipfile.ZipFile(tmp_path / "task.zip", "w") as archive:
        archive.write(path, path.name)
    for file in (path, tmp_path / "task.zip"):
        dataset = load_dataset(file, tmp_path)
        (example,) = dataset.train
        assert example.source.video == "day 1/Café.MP4" and example.is_available
        assert get_tube_intervals(example) == [(0, 2, 5), (0, 8, 9)]
        assert example.tubes[0].boxes[:, 0].tolist() == [5, 7.5, 10]
        np.testing.assert_allclose(example.tubes[1].boxes[0], [2.5, 12.5, 22.5, 27.5])
        assert dataset.test == dataset.train and not dataset.held_out_examples


def test_cvat_project_frame_offsets_accumulate_per_subset(tmp_path):
    tasks = "".join(
        f"<task><id>{task_id}</id><name>{task_id}.mp4</name><size>10</size><subset>{subset}</subset>"
        "<start_frame>5</start_frame><frame_filter>step=2</frame_filter></task>"
        for task_id, subset in enumerate(["Test", "Test", "Train", "Train"])
    )
    tracks = "".join(
        f'<track label="run" task_id="{task_id}">{format_box(frame)}</track>'
        for task_id, frame in enumerate([7, 32, 7])
    )
    path = write_cvat_xml(tmp_path / "p.xml", f"<project><tasks>{tasks}</tasks></project>", tracks)
    examples = load_dataset(path, tmp_path).train
    assert [get_tube_intervals(example) for example in examples] == [[(0, 7, 9)]] * 3 + [[]]


@pytest.mark.parametrize(
    ("tracks", "message"),
    [
        ('<image id="0"/>', "CVAT for video"),
        ('<track id="4" label="a"><polygon frame="0"/></track>', "track 4.*polygon"),
        ('<track label="a"><box frame="0"/></track>', "lacks 'xtl'"),
        (f'<track label="a">{format_box(1)}{format_box(1)}</track>', "frame 1 has two boxes"),
        (
            f'<track label="a">{format_box(0)}{format_box(10**12)}</track>',
            "is not an integer from 0",
        ),
        ("<track>", "cannot be read"),
        ("", "contains no tube"),
    ],
)
def test_invalid_cvat_file_raises_dataset_error_with_cause(tmp_path, tracks, message):
    with pytest.raises(DatasetError, match=message):
        load_dataset(write_cvat_xml(tmp_path / "a.xml", "", tracks), tmp_path)


def test_annotation_with_transposed_size_raises_dataset_error(tmp_path, make_video):
    make_video(tmp_path / "a.mp4")
    size = "<task><original_size><width>96</width><height>160</height></original_size></task>"
    path = write_cvat_xml(tmp_path / "a.xml", size, f'<track label="a">{format_box(0)}</track>')
    with pytest.raises(DatasetError, match="rotated by 90 degrees"):
        get_tube_intervals(load_dataset(path, tmp_path).train[0])


@pytest.mark.parametrize(
    ("annotated_name", "expected_name"),
    [
        ("clip.mp4", "clip.mp4"),
        ("clip", "clip.mp4"),
        ("a/clip", "a/clip.mp4"),
        (r".\A\Clip.mp4", "a/clip.mp4"),
        (r"C:\Users\me\b\only.mov", "b/only.mov"),
        ("only", "b/only.mov"),
        ("frames.mp4", "b/frames"),
        ("absent.mp4", None),
        ("c/only.mov", None),
    ],
)
def test_annotated_name_matches_video_by_path_suffix(tmp_path, annotated_name, expected_name):
    for name in ("clip.mp4", "a/clip.mp4", "b/only.mov", "b/frames/001.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "t.csv").write_text(f"{HEADER}{annotated_name},0,run,0,1,2,3,4\n")
    (example,) = load_dataset(tmp_path / "t.csv", tmp_path).train
    assert (example.source.video if example.is_available else None) == expected_name


def test_ambiguous_or_duplicate_video_raises_dataset_error(tmp_path, make_video):
    shutil.copytree(make_video(tmp_path / "a/clip.mp4", 1).parent, tmp_path / "b")
    (tmp_path / "t.csv").write_text(f"{HEADER}clip,0,run,0,1,2,3,4\n")
    with pytest.raises(DatasetError, match=r"a/clip\.mp4 or b/clip\.mp4"):
        load_dataset(tmp_path / "t.csv", tmp_path)
    (tmp_path / "t.csv").write_text(f"{HEADER}a/clip,0,run,0,1,2,3,4\na/clip.mp4,0,run,0,1,2,3,4")
    with pytest.raises(DatasetError, match="twice"):
        load_dataset(tmp_path / "t.csv", tmp_path)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_act_pickle_is_matched_to_image_sequences(tmp_path, protocol):
    (tmp_path / "run/one").mkdir(parents=True)
    Image.new("RGB", (16, 12)).save(tmp_path / "run/one/00001.jpg")
    rows = np.asfortranarray([[1, 2, 3, 4, 5], [2, 2, 3, 6, 7]], ">f4")
    ground_truth = {
        "labels": ["walk", "run"],
        "train_videos": [["run/one"], ["run/two"]],
        "test_videos": [["run/two"], ["run/one"]],
        "gttubes": {"run/one": defaultdict(list, {np.int64(1): [rows]})},
        "nframes": {"run/one": np.int32(2)},
        "resolution": {"run/one": (12, 16)},
    }
    (tmp_path / "gt.pkl").write_bytes(pickle.dumps(ground_truth, protocol))
    dataset = load_dataset(tmp_path / "gt.pkl", tmp_path, 2)
    (example,) = dataset.held_out_examples
    assert dataset.labels == ("walk", "run") and example.is_available
    assert get_tube_intervals(pickle.loads(pickle.dumps(example))) == [(1, 0, 2)]
    assert example.tubes[0].boxes.tolist() == [[2, 3, 5, 6], [2, 3, 7, 8]]
    with pytest.raises(DatasetError, match="no split 3"):
        load_dataset(tmp_path / "gt.pkl", tmp_path, 3)


def test_act_pickle_numbers_ucf101_frames_by_timestamp(tmp_path, make_video):
    name = "Diving/v_Diving_g03_c01"
    make_video(tmp_path / f"{name}.avi", 4, "mpeg4", ticks=[0, 1, 8, 9])
    ground_truth = {
        "labels": ["Diving"],
        "test_videos": [[name]],
        "gttubes": {name: {0: [np.array([[1, 2, 3, 4, 5], [10, 2, 3, 6, 7]])]}},
        "nframes": {name: 10},
    }
    (tmp_path / "gt.pkl").write_bytes(pickle.dumps(ground_truth))
    (example,) = load_dataset(tmp_path / "gt.pkl", tmp_path).test
    assert get_tube_intervals(example) == [(0, 0, 10)]
    assert len(list(read_frames(example.source.path, example.source.numbering))) == 10


def test_act_pickle_reader_executes_no_code(tmp_path):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    for content, message in (
        (FileCreator(), "would execute"),
        (np.array([None]), "non-numeric dtype"),
    ):
        (tmp_path / "gt.pkl").write_bytes(pickle.dumps({"labels": content}))
        with pytest.raises(DatasetError, match=message):
            load_dataset(tmp_path / "gt.pkl", tmp_path)
    assert not (tmp_path / "created").exists()


def test_custom_dataset_does_not_take_a_public_name(tmp_path):
    (tmp_path / "jhmdb").mkdir()
    (tmp_path / "jhmdb/t.csv").write_text(f"{HEADER}clip,0,run,0,1,2,3,4\n")
    assert load_dataset(tmp_path / "jhmdb", tmp_path).name == "own-jhmdb"
