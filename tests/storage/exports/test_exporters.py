import csv
import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest

from ojla import Tube
from tubeflow.errors import ConfigurationError
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.exports.exporters import export_tubes
from tubeflow.storage.foreign import read_tube_table
from tubeflow.storage.person_box_import import read_person_boxes
from tubeflow.storage.store import Store
from tubeflow.storage.store.paths import build_video_output_path
from tubeflow.storage.store.schemas import VideoRecord, VideoResult
from tubeflow.storage.store.track_tables import Tracks


def summarize_tubes(tubes, labels):
    return [
        (labels[tube.label], tube.actor_id, tube.start_frame, tube.boxes.tolist()) for tube in tubes
    ]


@pytest.mark.parametrize("name", ["tubes.csv", "tubes.parquet", "tubes.XML", "directory"])
def test_exported_tubes_round_trip_through_load_dataset(store, tmp_path, name, monkeypatch):
    monkeypatch.setattr("tubeflow.storage.store.queries.FRAME_BATCH_SIZE", 1)
    export_tubes(store, tmp_path / name)
    dataset = load_dataset(tmp_path / name, tmp_path / "videos")
    assert len(dataset.train) == 2
    for example in dataset.train:
        record = store.records[example.source.video]
        stored_tubes = store.read_tubes([record])[record.video]
        assert example.is_available
        assert summarize_tubes(example.tubes, dataset.labels) == summarize_tubes(
            stored_tubes, record.labels
        )
    with pytest.raises(ConfigurationError, match="--replace"):
        export_tubes(store, tmp_path / name)


def test_csv_export_escapes_spreadsheet_formulas(store, tmp_path):
    (path,) = export_tubes(store, tmp_path / "t.csv", videos=["-a/clip.mp4"], min_score=0.7)
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert {(row["video"], row["label"]) for row in rows} == {("'-a/clip.mp4", "'=1+1")}
    assert len(rows) == 12


def test_cvat_export_simplifies_key_frames_and_terminates_track(store, tmp_path):
    videos = [str(tmp_path / "videos/-a")]
    (path,) = export_tubes(store, tmp_path / "out", videos=videos, labels=["=1+1"])
    key_frame_boxes = ET.parse(path).findall("track/box[@keyframe='1']")
    attributes = [(int(box.get("frame")), int(box.get("outside"))) for box in key_frame_boxes]
    assert attributes == [(3, 0), (14, 0), (15, 1)]


def test_cvat_export_numbers_frames_in_decoding_order(tmp_path, make_video):
    path = make_video(tmp_path / "gaps.avi", 4, "mpeg4", ticks=[0, 1, 4, 5])
    record = VideoRecord(
        "gaps", str(path), frames=6, fps=25, width=160, height=96, labels=("run",),
        numbering="timestamps",
    )  # fmt: skip
    boxes = np.arange(1, 6)[:, None] + [0, 0, 9, 9]
    with Store.open_for_writing(tmp_path / "store") as store:
        store.commit_results([VideoResult(record, None, [Tube(0, 1, 1, boxes, np.ones(5))])])
    export_tubes(store, tmp_path / "t.xml")
    (tube,) = load_dataset(tmp_path / "t.xml", tmp_path).train[0].tubes
    assert (tube.start_frame, tube.boxes[:, 0].tolist()) == (1, [1, 4, 5])


@pytest.mark.parametrize(
    ("file_name", "options", "message"),
    [
        ("t.json", {}, "unsupported suffix '.json'"),
        ("t.csv", {"format_name": "coco"}, "Unknown --format"),
        ("t.csv", {"format_name": "fiftyone"}, "a directory"),
        ("t.txt", {}, "No tracks are stored"),
        ("t.csv", {"labels": ["fly"]}, "no label 'fly'"),
        ("t.csv", {"videos": ["broken.mp4"]}, "no finished video"),
    ],
)
def test_invalid_export_arguments_write_no_file(store, tmp_path, file_name, options, message):
    with pytest.raises(ConfigurationError, match=message):
        export_tubes(store, tmp_path / file_name, **options)
    assert not (tmp_path / file_name).exists()


def test_output_path_stays_inside_output_directory(tmp_path):
    path = build_video_output_path(tmp_path, "/../../a/./b.mp4", ".xml")
    assert path.parent == tmp_path / "a"


def test_export_includes_rows_of_video_whose_last_attempt_failed(store, tmp_path):
    with Store.open_for_writing(store.root) as writer:
        writer.commit_results([VideoResult(writer.records["-a/clip.mp4"].mark_failed("corrupt"))])
    (path,) = export_tubes(Store(store.root), tmp_path / "t.parquet")
    for source in (path, store.root):
        assert len(read_tube_table(source)[1]["-a/clip.mp4"]) == 3


def test_mot_export_is_one_based_and_round_trips(tmp_path):
    boxes = np.array([[0, 0, 10, 20], [1.5, 0, 11.5, 20], [30, 5, 40, 25]], np.float32)
    actor_ids, frames, times = np.array([0, 0, 1]), np.array([0, 1, 0]), np.zeros(3)
    tracks = Tracks(actor_ids, frames, boxes, np.full(3, 0.5), times, times, 0 * frames)
    records = [
        VideoRecord(name, frames=2, labels=("run",), tracks_key="k")
        for name in ("a/cam.mp4", "b/cam.mp4", "b/street.mp4")
    ]
    with Store.open_for_writing(tmp_path / "store") as store:
        store.commit_results([VideoResult(record, None, [], tracks) for record in records])
    store = Store(tmp_path / "store")
    paths = export_tubes(store, tmp_path / "mot", format_name="mot")
    assert len(set(paths)) == 3 and paths[2] == tmp_path / "mot/street.txt"
    assert paths[2].read_text().startswith("1,1,1.00,1.00,10.00,20.00,0.5000,-1,-1,-1\n1,2,")
    for path in (paths[2], store.root):
        people = read_person_boxes(path, ["b/street.mp4"])["b/street.mp4"]
        assert people.boxes.tolist() == boxes[[0, 2, 1]].tolist()
        assert np.diff(people.actor_ids).tolist() == [1, -1]
    with pytest.raises(ConfigurationError, match="holds one video, not 3"):
        export_tubes(store, tmp_path / "all.txt")


def test_fiftyone_export_has_temporal_detections_and_identities(store, tmp_path):
    (path,) = export_tubes(store, tmp_path / "out", format_name="fiftyone", min_score=0.5)
    entry = json.loads(path.read_text())["index"][0]
    assert entry["data"] == store.records["-a/clip.mp4"].path
    labels = json.loads((path.parent / entry["labels"]).read_text())
    assert [event["support"]["ranges"] for event in labels["events"]["events"]] == ["4-15", "11-20"]
    assert [box["index"] for box in labels["frames"]["11"]["objects"]["objects"]] == [0, 1]
    (box,) = labels["frames"]["4"]["objects"]["objects"]
    assert box["bounding_box"]["bottom_right"] == {"x": 40 / 160, "y": 90 / 96}
