"""Matches annotations to video files and image sequences."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from ojla import Tube
from tubeflow.errors import DatasetError, VideoError
from tubeflow.storage.datasets.annotation_bounds import validate_tube_bounds
from tubeflow.storage.datasets.splits import Example
from tubeflow.storage.filesystem import Location, get_relative_path
from tubeflow.storage.formats.annotations import VideoAnnotation, transform_boxes
from tubeflow.storage.store.schemas import escape_invalid_utf8
from tubeflow.storage.store.video_discovery import VIDEO_SUFFIXES, walk_videos
from tubeflow.storage.video import Numbering, Source, probe_video


class VideoIndex:
    """The videos under `root`, indexed by every suffix of their path components.

    The extension is optional in a lookup. Case and Unicode normalization only break ties.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        self._paths_by_suffix: dict[str, list[Location]] = defaultdict(list)
        for path, depth in walk_videos(root, include_image_sequences=True):
            components = _normalize_name(path.as_posix()).split("/")[-depth - 1 :]
            stem = components[-1] if path.is_dir() else PurePosixPath(components[-1]).stem
            for base_name in {components[-1], stem}:
                for start in range(len(components)):
                    self._paths_by_suffix["/".join([*components[start:-1], base_name])].append(path)

    def find_source(self, annotation: VideoAnnotation) -> Source:
        """Return the annotated video, named by its path relative to `root`.

        If no video matches, the returned source's path does not exist.

        Raises:
            DatasetError: Every matching name in `annotation.names` matches several videos.
        """
        matches = [paths for name in annotation.names if (paths := self._find_paths(name))]
        name = annotation.names[0]
        numbering = Numbering(annotation.numbering, annotation.frame_count)
        if not matches:
            return Source(name, self.root / name, numbering)
        path, *other_paths = min(matches, key=len)
        if other_paths:
            raise DatasetError(
                f"The video name {name!r} is ambiguous: it could be {self._get_video_name(path)} "
                f"or {self._get_video_name(other_paths[0])}. Use a longer path in the annotations."
            )
        return Source(self._get_video_name(path), path, numbering)

    def _find_paths(self, name: str) -> list[Location]:
        name = PurePosixPath(name.replace("\\", "/")).as_posix()
        normalized_name = _normalize_name(name)
        stem, extension = os.path.splitext(name)  # noqa: PTH122
        paths = self._paths_by_suffix.get(normalized_name, [])
        if not paths and extension.lower() in VIDEO_SUFFIXES:  # Extracted to an image sequence.
            candidates = self._paths_by_suffix.get(_normalize_name(stem), [])
            paths = [path for path in candidates if path.is_dir()]
        if not paths and (name.startswith("/") or name[1:3] == ":/"):  # From another machine.
            components = normalized_name.split("/")
            paths = [
                path
                for suffix in ("/".join(components[start:]) for start in range(1, len(components)))
                for path in self._paths_by_suffix.get(suffix, [])
                if self._matches_full_name(path, suffix)
            ][:1]
        paths = [path for path in paths if self._get_video_name(path) == name] or paths
        return [path for path in paths if self._matches_full_name(path, normalized_name)] or paths

    def _matches_full_name(self, path: Location, normalized_name: str) -> bool:
        return any(
            _normalize_name(self._get_video_name(variant)) == normalized_name
            for variant in (path, path.with_suffix(""))
        )

    def _get_video_name(self, path: Location) -> str:
        name = path.name if path == self.root else get_relative_path(path, self.root).as_posix()
        return escape_invalid_utf8(name)


def build_examples(
    annotations: Sequence[VideoAnnotation],
    labels: Sequence[str],
    video_index: VideoIndex,
    annotation_path: Location,
) -> list[Example]:
    """Create one example per annotation, whose video-level class is its most frequent tube label.

    Args:
        labels: The data set's labels, which the examples and their tubes index.
        annotation_path: The annotations' location, for error messages.

    Raises:
        DatasetError: A video name is ambiguous, or two annotations match the same video.
    """
    examples = {}
    for annotation in annotations:
        source = video_index.find_source(annotation)
        if source.video in examples:
            raise DatasetError(
                f"{annotation_path} annotates {source.video} twice. Remove one annotation."
            )
        counts = Counter(labels.index(annotation.labels[tube.label]) for tube in annotation.tubes)
        label = max(counts, key=counts.__getitem__, default=-1)
        read_tubes = partial(_convert_tubes, annotation, labels, source)
        examples[source.video] = Example(
            source, label, read_tubes, annotated_frames=annotation.annotated_frames
        )
    return list(examples.values())


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _convert_tubes(
    annotation: VideoAnnotation, labels: Sequence[str], source: Source
) -> list[Tube]:
    """Map the tubes to indices in `labels` and to the displayed frames of the video `source`."""
    tubes = [
        replace(tube, label=labels.index(annotation.labels[tube.label]))
        for tube in annotation.tubes
    ]
    if not tubes or not source.path.exists():
        return tubes
    try:
        info = probe_video(source.path)
    except VideoError:  # Reported when the video is processed.
        return tubes
    display_size = info.width, info.height
    stored_info = info if annotation.uses_stored_pixels else None
    expected_size = (stored_info and stored_info.unscaled_size) or display_size
    width, height = annotation.size or expected_size
    if width != height and (height, width) == expected_size:
        raise DatasetError(
            f"{source.path.name} is displayed at {info.width}x{info.height}, but was annotated "
            f"at {width}x{height}, rotated by 90 degrees. Annotate an upright copy."
        )
    tubes = [
        replace(tube, boxes=transform_boxes(tube.boxes, (width, height), display_size, stored_info))
        for tube in tubes
    ]
    validate_tube_bounds(tubes, source, info)
    return tubes
