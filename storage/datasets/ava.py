"""The reader of AVA (Gu et al., 2018), which annotates one key frame a second."""

from collections.abc import Sequence
from typing import NoReturn

from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.splits import Dataset, Example, KeyFrameFiles
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store.video_discovery import walk_videos
from tubeflow.storage.video import Source


def read_ava(root: Location, split: int) -> Dataset:
    """Read the validation set as the test videos. Its files are in `root` or a subdirectory."""
    # These import pandas, which is slow.
    from tubeflow.storage.exports.ava_export import get_time_offset_s
    from tubeflow.storage.formats.ava import read_key_frames, read_label_map

    if split != 1:
        raise DatasetError(f"--split {split} is invalid: ava has only split 1.")
    directories = [root, *sorted((path for path in root.glob("[!.]*") if path.is_dir()), key=str)]
    boxes_path = _find_file(directories, "ava_val_v*.csv", "ava_val.csv", "gt.csv")
    if not boxes_path:
        raise DatasetError(f"{root} has no ava_val_v2.2.csv or gt.csv. Check --data.")
    # Prefer the files of the same version, and the 60 classes that are evaluated by convention.
    version = boxes_path.stem.partition("ava_val")[2]
    label_map_patterns = (
        f"*action_list{version}_for_activitynet*txt", "*action_list*_for_activitynet*txt",
        f"*action_list{version}.*txt", "*action_list*txt",
    )  # fmt: skip
    label_map_path = _find_file([boxes_path.parent], *label_map_patterns) or _find_file(
        directories, *label_map_patterns
    )
    if not label_map_path:
        raise DatasetError(f"{root} has no label map, ava_action_list_*.pbtxt. Download it.")
    exclusions_path = _find_file(
        directories, f"ava_val_excluded_timestamps{version}.csv", "*val_excluded_timestamps*.csv"
    )
    label_map = read_label_map(label_map_path)
    # A 15-minute clip takes precedence over its film.
    video_paths = sorted((path for path, _ in walk_videos(root)), key=get_time_offset_s)
    paths_by_id = {path.stem: path for path in video_paths}
    test = [
        Example(Source(name, paths_by_id.get(name, root / "videos" / name)), -1, _reject_tubes)
        for name in read_key_frames(boxes_path)["video"].unique()
    ]
    files = KeyFrameFiles(boxes_path, exclusions_path, tuple(label_map))
    return Dataset("ava", tuple(label_map.values()), [], test, key_frame_files=files)


def _find_file(directories: Sequence[Location], *patterns: str) -> Location | None:
    """Return the latest version among the matches of the first pattern that has any."""
    for pattern in patterns:
        if paths := [path for directory in directories for path in directory.glob(pattern)]:
            return max(paths, key=lambda path: path.name)
    return None


def _reject_tubes() -> NoReturn:
    raise DatasetError("ava has boxes on key frames, not tubes. It supports only --task detection.")
