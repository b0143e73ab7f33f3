"""CVAT's conventions: frame steps, attributes, shapes, pixel geometry and project metadata."""

import xml.etree.ElementTree as ET
from fractions import Fraction

import av
import numpy as np
import pytest

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.exports.cvat_writer import write_cvat
from tubeflow.storage.exports.exporters import export_tubes
from tubeflow.storage.formats.annotations import VideoAnnotation
from tubeflow.storage.formats.cvat import CORNER_ATTRIBUTES, read_cvat
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord, VideoResult
from tubeflow.storage.video import probe_video, read_frames


def format_track(frames, outside_frame=None, label="wave", attribute="action", values=()):
    boxes = [
        f'<box frame="{frame}" outside="{int(frame == outside_frame)}" xtl="{frame}" ytl="0" '
        f'xbr="{frame + 9}" ybr="9">'
        + "".join(f'<attribute name="{attribute}">{v}</attribute>' for v in values[i : i + 1])
        + "</box>"
        for i, frame in enumerate(frames)
    ]
    return f'<track label="{label}">{"".join(boxes)}</track>'


@pytest.fixture
def read_intervals(tmp_path):
    def read_intervals(tracks, task=""):
        path = tmp_path / "a.xml"
        path.write_text(f"<annotations><meta><task>{task}</task></meta>{tracks}</annotations>")
        (annotation,) = read_cvat(path, "a")
        return [
            (annotation.labels[tube.label], tube.start_frame, tube.stop_frame)
            for tube in annotation.tubes
        ]

    return read_intervals


def test_tube_ends_at_outside_box_or_at_end_of_task(read_intervals):
    task = "<stop_frame>44</stop_frame><frame_filter>step=10</frame_filter>"
    tracks = format_track([10, 20, 30], outside_frame=30) + format_track([30, 40])
    assert read_intervals(tracks, task) == [("wave", 10, 30), ("wave", 30, 45)]


@pytest.mark.parametrize("attribute", ["action", "Activity", "behavior_type"])
def test_action_attribute_labels_each_interval(read_intervals, attribute):
    values = ["wave", "wave", "none", "sit", "sit"]
    track = format_track(range(5), label="person", attribute=attribute, values=values)
    assert read_intervals(track) == [("wave", 0, 2), ("sit", 3, 5)]


def test_other_attribute_is_an_error_only_without_action_labels(read_intervals):
    assert read_intervals(format_track([0], attribute="doing", values=["x"])) == [("wave", 0, 1)]
    with pytest.raises(DatasetError, match="attribute 'doing'"):
        read_intervals(format_track([0], label="Person", attribute="doing", values=["wave"]))


@pytest.mark.parametrize("interval", [1, 5])
def test_shapes_are_rejected(read_intervals, interval):
    tracks = [format_track([frame, frame + 1], frame + 1) for frame in range(0, 20, interval)]
    with pytest.raises(DatasetError, match="draw tracks"):
        read_intervals("".join(tracks))


def test_project_has_labels_and_only_valid_xml_characters(tmp_path):
    annotations = [
        VideoAnnotation((f"{index}\ufffe\uffff\ud800\x01😀",), labels, [], (8, 8), 1)
        for index, labels in enumerate([("sit", "wave"), ("wave", "run\ufffe")])
    ]
    write_cvat(tmp_path / "a.xml", annotations)
    project = ET.parse(tmp_path / "a.xml").find("meta/project")
    assert [name.text for name in project.findall("labels/label/name")] == ["sit", "wave", "run�"]
    assert project.findtext("tasks/task/name") == "0����😀"


def find_white_box(rgb):
    rows, columns = np.nonzero(rgb.min(axis=2) > 200)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("aspect_ratio", [1, 2])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180])
def test_boxes_refer_to_rotated_stored_pixels(
    tmp_path, make_video, aspect_ratio, is_mirrored, degrees
):
    def configure_stream(stream):
        stream.cctx.sample_aspect_ratio = Fraction(aspect_ratio)
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    path = make_video(tmp_path / "a.mp4", 2, configure_stream=configure_stream)
    with av.open(path) as container:  # As CVAT decodes it.
        image = list(container.decode(video=0))[1]
        cvat_box = find_white_box(np.rot90(image.to_ndarray(format="rgb24"), image.rotation // 90))
    display_box, info = find_white_box(list(read_frames(path))[1].to_rgb()), probe_video(path)
    record = VideoRecord(
        "a.mp4", str(path), frames=2, width=info.width, height=info.height, labels=("run",)
    )
    with Store.open_for_writing(tmp_path / "store") as store:
        store.commit_results([VideoResult(record, None, [Tube(0, 1, 1, [display_box], [1])])])
    export_tubes(Store(tmp_path / "store"), tmp_path / "a.xml")
    box = ET.parse(tmp_path / "a.xml").find("track/box")
    assert [float(box.get(name)) for name in CORNER_ATTRIBUTES] == pytest.approx(cvat_box, abs=1)
    (tube,) = load_dataset(tmp_path / "a.xml", tmp_path).test[0].tubes
    assert tube.boxes[0] == pytest.approx(display_box, abs=0.01)
