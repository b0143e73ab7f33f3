"""The reader of LIRIS-HARL (Wolf et al., 2014), which has one XML file per video."""

import xml.etree.ElementTree as ET

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.splits import Dataset
from tubeflow.storage.datasets.video_matching import VideoIndex, build_examples
from tubeflow.storage.filesystem import Location, get_relative_path
from tubeflow.storage.formats.annotations import VideoAnnotation, interpolate_tube

LIRIS_LABELS = (
    "discussion", "give an object", "put or take an object", "enter or leave a room",
    "try to enter a room", "unlock and enter a room", "leave baggage", "shake hands",
    "type on a keyboard", "telephone",
)  # fmt: skip


def read_liris(root: Location, split: int) -> Dataset:
    """Read the annotations in the directories of `root` whose names start with train or test."""
    if split != 1:
        raise DatasetError(f"--split {split} is invalid: liris has only split 1.")
    video_index = VideoIndex(root)
    train, test = (
        build_examples(_read_subset(root, subset), LIRIS_LABELS, video_index, root)
        for subset in ("train", "test")
    )
    return Dataset("liris", LIRIS_LABELS, train, test)


def _read_subset(root: Location, subset: str) -> list[VideoAnnotation]:
    directories = [path for path in root.iterdir() if path.name.lower().startswith(subset)]
    paths = [path for directory in directories for path in directory.rglob("[!.]*.[xX][mM][lL]")]
    return [
        annotation
        for path in sorted(paths, key=lambda path: path.parts)
        for annotation in _read_file(path, root)
    ]


def _read_file(path: Location, root: Location) -> list[VideoAnnotation]:
    file_names = get_relative_path(path, root).with_suffix("").as_posix(), path.stem
    annotations = []
    try:
        videos = list(fromstring(path.read_bytes().lstrip()).iter("video"))
        if not videos:
            raise DatasetError("it has no <video> element")
        for video in videos:
            declared_name = (video.findtext("videoName") or "").strip()
            names = (*file_names, declared_name) if len(videos) == 1 else (declared_name,)
            tubes = [
                _parse_tube(action, index) for index, action in enumerate(video.iter("action"))
            ]
            annotations.append(
                VideoAnnotation(names if declared_name else file_names, LIRIS_LABELS, tubes)
            )
    except (ET.ParseError, DefusedXmlException, LookupError, ValueError) as error:
        cause = f"an element lacks {error}" if isinstance(error, KeyError) else error
        raise DatasetError(f"{path} cannot be read as LIRIS-HARL's XML: {cause}.") from error
    return annotations


def _parse_tube(action: ET.Element, actor_id: int) -> Tube:
    """Convert 1-based frames, classes and (x, y, width, height) boxes."""
    label = int(action.attrib["class"]) - 1
    attributes = ("framenr", "x", "y", "width", "height")
    rows = np.array(sorted([float(box.attrib[name]) for name in attributes] for box in action))
    if not 0 <= label < len(LIRIS_LABELS) or not len(rows):
        raise DatasetError(
            f"an action has class {label + 1} and {len(rows)} boxes; it requires at least one box "
            f"and a class from 1 to {len(LIRIS_LABELS)}"
        )
    top_left = rows[:, 1:3] - 1
    boxes = np.hstack([top_left, top_left + rows[:, 3:]])
    return interpolate_tube(label, rows[:, 0] - 1, boxes, actor_id)
