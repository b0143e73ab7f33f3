"""Readers of the data sets with video-level classes only: UCF101, HMDB51 and NTU RGB+D."""

import re
from functools import partial

from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.keypoints import read_ntu_skeletons
from tubeflow.storage.datasets.splits import (
    Dataset,
    Example,
    find_directory,
    read_hmdb_split,
    read_lines,
)
from tubeflow.storage.datasets.ucf101 import find_ucf_video_directory, read_ucf_split
from tubeflow.storage.filesystem import Location
from tubeflow.storage.video import Source

_NTU_TEST_VIDEO_COUNT = 16_560
_NTU_CLASS_COUNT = 60
_NTU_TRAINING_SUBJECTS = {1, 2, 4, 5, 8, 9, 13, 14, 15, 16, 17, 18, 19, 25, 27, 28, 31, 34, 35, 38}
_NTU_FILE_PATTERN = re.compile(r"(S\d{3}C\d{3}P(\d{3})R\d{3}A(\d{3}))_rgb\.avi")


def read_ucf101_classes(root: Location, split: int) -> Dataset:
    """Read all 101 classes, in the order of classInd.txt."""
    labels = tuple(line.split()[-1] for line in read_lines(root / "ucfTrainTestlist/classInd.txt"))
    video_directory = find_ucf_video_directory(root)

    def create_example(video_name: str) -> Example:
        if (action := video_name.partition("/")[0]) not in labels:
            raise DatasetError(
                f"Split {split} lists {video_name}, but classInd.txt has no class {action!r}."
            )
        source = Source(video_name, video_directory / f"{video_name}.avi")
        return Example(source, labels.index(action), list)

    train, test = (
        [create_example(name) for name in read_ucf_split(root, subset, split)]
        for subset in ("train", "test")
    )
    return Dataset("ucf101-classes", labels, train, test, has_boxes=False)


def read_hmdb51(root: Location, split: int) -> Dataset:
    """Read the classes that have a split file, in alphabetical order."""
    split_directory = find_directory(
        root, ".", "testTrainMulti_7030_splits", "splits", pattern="*_split*.txt"
    )
    suffix = f"_test_split{split}.txt"
    split_files = split_directory.glob(f"[!.]*{suffix}")
    labels = tuple(sorted(path.name.removesuffix(suffix) for path in split_files))
    if not labels:
        raise DatasetError(f"{root} has no split file CLASS{suffix}. Check --data and --split.")
    video_directory = find_directory(root, "hmdb51_org", "videos", ".")
    subsets: dict[str, list[Example]] = {"train": [], "test": []}
    for label, action in enumerate(labels):
        if not (entries := list(read_hmdb_split(split_directory, action, split))):
            raise DatasetError(
                f"{split_directory / (action + suffix)} lists no video. Download it again."
            )
        for file_name, subset in entries:
            video_name = f"{action}/{file_name.removesuffix('.avi')}"
            source = Source(video_name, video_directory / action / file_name)
            subsets[subset].append(Example(source, label, list))
    return Dataset("hmdb51", labels, subsets["train"], subsets["test"], has_boxes=False)


def read_ntu(root: Location, split: int) -> Dataset:
    """Read the cross-subject split. NTU has no split files, so only videos on disk are listed."""
    if split != 1:
        raise DatasetError(f"--split {split} is invalid: ntu has only the cross-subject split, 1.")
    skeleton_paths = {path.stem: path for path in root.rglob("*.skeleton")}
    video_paths: list[Location] = list(root.rglob("*_rgb.avi"))
    train: list[Example] = []
    test: list[Example] = []
    for path in sorted(video_paths, key=lambda path: path.parts):
        if (match := _NTU_FILE_PATTERN.fullmatch(path.name)) and int(match[3]) <= _NTU_CLASS_COUNT:
            name, subject, action = match.groups()
            skeleton_path = skeleton_paths.get(name)
            reader = partial(read_ntu_skeletons, skeleton_path) if skeleton_path else None
            example = Example(Source(name, path), int(action) - 1, list, read_skeletons=reader)
            (train if int(subject) in _NTU_TRAINING_SUBJECTS else test).append(example)
    labels = tuple(f"A{index + 1:03}" for index in range(_NTU_CLASS_COUNT))
    unlisted_count = max(_NTU_TEST_VIDEO_COUNT - len(test), 0)
    return Dataset("ntu", labels, train, test, has_boxes=False, unlisted_test_count=unlisted_count)
