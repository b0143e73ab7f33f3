"""The reader of J-HMDB (Jhuang et al., 2013)."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.keypoints import read_jhmdb_skeletons
from tubeflow.storage.datasets.splits import (
    Dataset,
    Example,
    find_directory,
    read_hmdb_split,
    read_matlab_variable,
)
from tubeflow.storage.filesystem import Location
from tubeflow.storage.formats.annotations import create_ground_truth_tube
from tubeflow.storage.video import Source

JHMDB_LABELS = (
    "brush_hair", "catch", "clap", "climb_stairs", "golf", "jump", "kick_ball", "pick", "pour",
    "pullup", "push", "run", "shoot_ball", "shoot_bow", "shoot_gun", "sit", "stand",
    "swing_baseball", "throw", "walk", "wave",
)  # fmt: skip


def read_jhmdb(root: Location, split: int) -> Dataset:
    """Read split 1, 2 or 3. Masks and joints are read on demand."""
    video_directory = find_directory(
        root, "ReCompress_Videos", "JHMDB_video/ReCompress_Videos", "videos"
    )
    subsets: dict[str, list[Example]] = {"train": [], "test": []}
    for label, action in enumerate(JHMDB_LABELS):
        for file_name, subset in read_hmdb_split(root / "splits", action, split):
            video_name = f"{action}/{file_name.removesuffix('.avi')}"
            mask_path = root / "puppet_mask" / video_name / "puppet_mask.mat"
            joint_path = root / "joint_positions" / video_name / "joint_positions.mat"
            example = Example(
                Source(video_name, video_directory / action / file_name),
                label,
                partial(_read_mask_tubes, mask_path, label),
                mask_path,
                partial(read_jhmdb_skeletons, joint_path) if joint_path.exists() else None,
            )
            subsets[subset].append(example)
    return Dataset("jhmdb", JHMDB_LABELS, subsets["train"], subsets["test"])


def read_silhouettes(example: Example) -> NDArray[np.bool_]:
    """Read the actor's masks, of shape (frame_count, height, width).

    Raises:
        DatasetError: `example` is not from J-HMDB, or its mask file is unreadable.
    """
    if not example.annotation_path:
        raise DatasetError(f"{example.source.video} has no silhouettes: only J-HMDB's clips do.")
    return np.ascontiguousarray(_read_masks(example.annotation_path))


def _read_masks(path: Location) -> NDArray[np.bool_]:
    return np.atleast_3d(read_matlab_variable(path, "part_mask")).transpose(2, 0, 1) > 0


def _read_mask_tubes(path: Location, label: int) -> list[Tube]:
    """Return one tube of the masks' bounding boxes, interpolated across empty masks."""
    masks = _read_masks(path)
    columns, rows = masks.max(axis=1), masks.max(axis=2)
    visible_frames = np.flatnonzero(rows.any(axis=1))
    if not len(visible_frames):
        raise DatasetError(f"{path} has an empty mask on every frame. Download it again.")
    edges = (
        columns.argmax(axis=1),
        rows.argmax(axis=1),
        columns.shape[1] - columns[:, ::-1].argmax(axis=1),
        rows.shape[1] - rows[:, ::-1].argmax(axis=1),
    )
    frames = np.arange(len(masks))
    boxes = [np.interp(frames, visible_frames, edge[visible_frames]) for edge in edges]
    return [create_ground_truth_tube(label, 0, np.stack(boxes, axis=1))]
