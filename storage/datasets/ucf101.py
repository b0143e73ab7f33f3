"""The reader of UCF101-24: videos by Soomro et al., annotations as corrected by Singh et al."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.splits import (
    Dataset,
    Example,
    find_directory,
    read_lines,
    read_matlab_variable,
)
from tubeflow.storage.filesystem import Location
from tubeflow.storage.formats.annotations import create_ground_truth_tube
from tubeflow.storage.video import Numbering, Source

UCF101_LABELS = (
    "Basketball", "BasketballDunk", "Biking", "CliffDiving", "CricketBowling", "Diving", "Fencing",
    "FloorGymnastics", "GolfSwing", "HorseRiding", "IceDancing", "LongJump", "PoleVault",
    "RopeClimbing", "SalsaSpin", "SkateBoarding", "Skiing", "Skijet", "SoccerJuggling", "Surfing",
    "TennisSwing", "TrampolineJumping", "VolleyballSpiking", "WalkingWithDog",
)  # fmt: skip


def read_ucf101(root: Location, split: int) -> Dataset:
    """Read the videos of a split that finalAnnots.mat annotates. Frames count by timestamp."""
    video_directory, annotation_path = find_ucf_video_directory(root), root / "finalAnnots.mat"
    examples = {}
    for entry in read_matlab_variable(annotation_path, "annot").ravel():
        video_name = str(entry["name"].item())
        if (action := video_name.partition("/")[0]) not in UCF101_LABELS:
            raise DatasetError(f"{annotation_path}: {video_name} is not in a class of UCF101-24.")
        numbering = Numbering("timestamps", int(entry["num_imgs"].item()))
        examples[video_name] = Example(
            Source(video_name, video_directory / f"{video_name}.avi", numbering),
            UCF101_LABELS.index(action),
            partial(_parse_tubes, entry["tubes"]),
        )
    train, test = (
        [examples[name] for name in read_ucf_split(root, subset, split) if name in examples]
        for subset in ("train", "test")
    )
    return Dataset("ucf101", UCF101_LABELS, train, test)


def read_ucf_split(root: Location, subset: str, split: int) -> list[str]:
    """Return the video names, as CLASS/NAME, of the `subset` "train" or "test"."""
    lines = read_lines(root / "ucfTrainTestlist" / f"{subset}list{split:02}.txt")
    return [line.split()[0].removesuffix(".avi") for line in lines]


def find_ucf_video_directory(root: Location) -> Location:
    """Return the directory under `root` that contains the class directories."""
    return find_directory(root, "UCF-101", "UCF101", "videos")


def _parse_tubes(entries: NDArray) -> list[Tube]:
    """Convert 1-based frames, classes and (x, y, width, height) boxes."""
    tubes = []
    for actor_id, entry in enumerate(entries.ravel()):
        start_frame, stop_frame = int(entry["sf"].item()) - 1, int(entry["ef"].item())
        boxes = entry["boxes"][: stop_frame - start_frame].astype(np.float32)
        boxes[:, :2] -= 1
        boxes[:, 2:] += boxes[:, :2]
        label = int(entry["class"].item()) - 1
        tubes.append(create_ground_truth_tube(label, start_frame, boxes, actor_id))
    return tubes
