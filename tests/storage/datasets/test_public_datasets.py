"""The readers of the public data sets and of ground-truth flow."""

import shutil

import numpy as np
import pytest
from scipy.io import savemat

from tubeflow.errors import DatasetError
from tubeflow.networks.segmentation.body_parts import draw_parts
from tubeflow.storage.datasets.ground_truth_flow import read_ground_truth_flow
from tubeflow.storage.datasets.image_datasets import read_mpii
from tubeflow.storage.datasets.jhmdb import JHMDB_LABELS, read_silhouettes
from tubeflow.storage.datasets.keypoints import read_ntu_skeletons
from tubeflow.storage.datasets.registry import DATASET_READERS, load_dataset
from tubeflow.storage.datasets.splits import Dataset
from tubeflow.storage.video import read_frames

LIRIS_XML = """<?xml version="1.0" encoding="UTF-8"?>
<tagset><video><videoName>vid0001</videoName>
  <action nr="1" class="8">
    <bbox x="11" y="21" width="30" height="40" framenr="3"/>
    <bbox x="15" y="21" width="30" height="40" framenr="5"/>
  </action>
</video></tagset>"""


def test_jhmdb_reads_splits_and_derives_boxes_from_masks(tmp_path):
    (tmp_path / "splits").mkdir()
    for action in JHMDB_LABELS:
        text = "\ufeffone clip.avi 1 \r\n\r\nother.avi 2\r\n"
        (tmp_path / f"splits/{action}_test_split1.txt").write_text(text)
    masks = np.zeros((12, 16, 3), np.uint8)
    masks[2:5, 4:9, 0] = masks[4:7, 6:11, 2] = 1
    (tmp_path / "puppet_mask/catch/other").mkdir(parents=True)
    savemat(tmp_path / "puppet_mask/catch/other/puppet_mask.mat", {"part_mask": masks})

    dataset = load_dataset("jhmdb", tmp_path)
    example = dataset.test[1]
    assert dataset.train[0].source.video == "brush_hair/one clip"
    assert example.tubes[0].boxes.tolist() == [[4, 2, 9, 5], [5, 3, 10, 6], [6, 4, 11, 7]]
    assert read_silhouettes(example).shape == (3, 12, 16) and example.read_skeletons is None
    assert not example.is_available
    with pytest.raises(DatasetError, match=r"split2\.txt is missing"):
        load_dataset("jhmdb", tmp_path, 2)


def test_ucf101_converts_to_zero_based_without_overflow(tmp_path):
    tubes = {"sf": 3, "ef": 4, "class": 2, "boxes": np.full((2, 4), 200, np.uint8)}
    entry = {"name": "BasketballDunk/v", "num_imgs": 9, "tubes": tubes}
    savemat(tmp_path / "finalAnnots.mat", {"annot": entry})
    (tmp_path / "ucfTrainTestlist").mkdir()
    (tmp_path / "ucfTrainTestlist/trainlist01.txt").write_text("Archery/v.avi 3\r\n")
    (tmp_path / "ucfTrainTestlist/testlist01.txt").write_text("BasketballDunk/v.avi\r\n")
    (example,) = load_dataset("ucf101", tmp_path).test
    (tube,) = example.tubes
    assert (tube.label, tube.start_frame, tube.stop_frame) == (1, 2, 4)
    assert tube.boxes[0].tolist() == [199, 199, 399, 399]


@pytest.mark.parametrize(
    ("name", "train_count", "test_count"), [("jhmdb", 660, 268), ("ucf101", 2284, 910)]
)
def test_real_videos_match_annotated_frame_count(data, name, train_count, test_count):
    dataset = load_dataset(name, data / name)
    assert (len(dataset.train), len(dataset.test)) == (train_count, test_count)
    available_examples = [
        example for example in dataset.train + dataset.test if example.is_available
    ]
    assert len(available_examples) > 20
    for example in available_examples:
        numbering = example.source.numbering
        frame_count = sum(1 for _ in read_frames(example.source.path, numbering))
        assert frame_count == (numbering.frame_count or example.tubes[0].stop_frame)


def test_ucf101_classes_lists_all_101_classes(data):
    dataset = load_dataset("ucf101-classes", data / "ucf101")
    assert (len(dataset.labels), len(dataset.train), len(dataset.test)) == (101, 9537, 3783)
    for example in dataset.test:
        assert example.source.video.startswith(f"{dataset.labels[example.label]}/")
    assert not dataset.has_boxes


def test_hmdb51_excludes_videos_marked_0(data):
    dataset = load_dataset("hmdb51", data / "formats/hmdb51")
    assert (dataset.labels, len(dataset.train), len(dataset.test)) == (("wave",), 70, 30)
    assert sum(example.is_available for example in dataset.train + dataset.test) == 1
    with pytest.raises(DatasetError, match="no split file"):
        load_dataset("hmdb51", data / "formats/hmdb51", split=2)


def test_ntu_is_split_by_subject(data, tmp_path):
    skeleton_path = data / "formats/ntu/S008C003P008R001A043.skeleton"
    shutil.copy(skeleton_path, tmp_path)
    for name in (skeleton_path.stem, "S001C001P003R001A060", "S018C001P008R001A061"):
        (tmp_path / f"{name}_rgb.avi").touch()
    dataset = load_dataset("ntu", tmp_path)
    assert [[example.label for example in subset] for subset in (dataset.train, dataset.test)] == [
        [42],
        [59],
    ]
    assert dataset.unlisted_test_count == 16_559
    frames = dataset.train[0].read_skeletons()
    (person,) = frames[0]
    assert len(frames) == 72 and person["face"] == pytest.approx(885.5291 + 581.556j)
    assert person["right shoulder"].real < person["left shoulder"].real
    assert len(np.unique(draw_parts([person], 1920, 1080))) == 16

    (truncated_path := tmp_path / "truncated.skeleton").write_bytes(
        skeleton_path.read_bytes()[:5000]
    )
    with pytest.raises(DatasetError, match="truncated"):
        read_ntu_skeletons(truncated_path)


def test_jhmdb_skeleton_overlaps_silhouette(data):
    example = next(
        example
        for example in load_dataset("jhmdb", data / "jhmdb").train
        if example.is_available and example.read_skeletons
    )
    drawn_mask, silhouette = (
        draw_parts(example.read_skeletons()[0], 320, 240) > 0,
        read_silhouettes(example)[0],
    )
    assert (drawn_mask & silhouette).sum() / drawn_mask.sum() > 0.7


def test_mpii_reads_multiple_skeletons_per_image(data):
    images = read_mpii(data / "formats/mpii")
    assert [len(image.ground_truth) for image in images] == [1, 1, 2]
    assert images[0].ground_truth[0]["right ankle"] == 619 + 393j
    assert draw_parts(images[2].ground_truth, 1280, 720).any()


@pytest.fixture
def liris_directory(tmp_path, make_video):
    for subset in ("training-validation", "test"):
        make_video(tmp_path / subset / "vid0001.mp4", frame_count=6)
        (tmp_path / subset / "vid0001.xml").write_text(LIRIS_XML)
    return tmp_path


def test_hmdb51_raises_dataset_error_for_empty_split_file(tmp_path):
    (tmp_path / "wave_test_split1.txt").touch()
    with pytest.raises(DatasetError, match=r"wave_test_split1\.txt lists no video"):
        load_dataset("hmdb51", tmp_path)


def test_liris_converts_to_zero_based(liris_directory):
    (liris_directory / "test/vid0001.xml").rename(liris_directory / "test/vid0001.XML")
    dataset = load_dataset("liris", liris_directory)
    assert [example.source.video for example in dataset.train + dataset.test] == [
        "training-validation/vid0001.mp4", "test/vid0001.mp4",
    ]  # fmt: skip
    (tube,) = dataset.test[0].tubes
    assert (dataset.labels[tube.label], tube.start_frame) == ("shake hands", 2)
    assert tube.boxes.tolist() == [[10, 20, 40, 60], [12, 20, 42, 60], [14, 20, 44, 60]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"8"', '"11"', "class from 1 to 10"), ('x="11"', "", "lacks 'x'"), ("</tagset>", "", "XML")],
)
def test_liris_raises_dataset_error_for_invalid_xml(liris_directory, old, new, message):
    (liris_directory / "test/vid0001.xml").write_text(LIRIS_XML.replace(old, new))
    with pytest.raises(DatasetError, match=f"vid0001.xml.*{message}"):
        load_dataset("liris", liris_directory)


def test_ground_truth_flow_is_read_from_npy_or_mat(tmp_path):
    flow = np.random.default_rng(0).random((3, 4, 5, 2), np.float32)
    np.save(tmp_path / "a.npy", flow)
    (tmp_path / "b").mkdir()
    savemat(tmp_path / "b/puppet_flow.mat", {"flow": flow.transpose(1, 2, 3, 0)})
    for video in "ab":
        np.testing.assert_array_equal(read_ground_truth_flow(tmp_path, video), flow)
    with pytest.raises(DatasetError, match=r"neither .*c\.npy"):
        read_ground_truth_flow(tmp_path, "c")


@pytest.mark.parametrize(("byte_count", "message"), [(20, "cannot be read"), (None, "shape")])
def test_invalid_ground_truth_flow_raises_dataset_error(tmp_path, byte_count, message):
    np.save(path := tmp_path / "a.npy", np.zeros((3, 4, 5)))
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(DatasetError, match=message):
        read_ground_truth_flow(tmp_path, "a")


def test_load_dataset_dispatches_to_registered_reader(tmp_path, monkeypatch):
    def read_example_dataset(root, split):
        return Dataset(f"{root.name}-{split}", (), [], [])

    monkeypatch.setitem(DATASET_READERS, "example", read_example_dataset)
    assert load_dataset("example", tmp_path, 2).name == f"{tmp_path.name}-2"
    with pytest.raises(DatasetError, match=r"no data set 'unknown'.*liris, ava, example"):
        load_dataset("unknown", tmp_path)
