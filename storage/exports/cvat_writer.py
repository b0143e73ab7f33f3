"""The writer of the XML format "CVAT for video 1.1"."""

import itertools
import re
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ojla import Tube
from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.formats.annotations import VideoAnnotation
from tubeflow.storage.formats.cvat import CORNER_ATTRIBUTES

#: CVAT stores only key frames. This bounds the error of its linear interpolation between them.
_KEY_FRAME_TOLERANCE_PX = 2.0
_SUBSET = "default"
#: The complement of XML 1.0's production Char. These are invalid even when escaped.
_INVALID_CHARACTER_PATTERN = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def write_cvat(path: Path, annotations: Sequence[VideoAnnotation]) -> None:
    """Write one annotation as a task, or several as a project.

    Each annotation must have `size` and `frame_count`.
    """
    root = ET.Element("annotations")
    _add_fields(root, version="1.1")
    task_parent = ET.SubElement(root, "meta")
    if is_project := len(annotations) > 1:
        project = ET.SubElement(task_parent, "project")
        _add_fields(project, id=0, name=path.stem)
        task_parent = ET.SubElement(project, "tasks")
        _add_labels(project, (label for annotation in annotations for label in annotation.labels))
        _add_fields(project, subsets=_SUBSET)
    frame_offset, track_ids = 0, itertools.count()
    for task_id, annotation in enumerate(annotations):
        assert annotation.size and annotation.frame_count
        (width, height), frame_count = annotation.size, annotation.frame_count
        task = ET.SubElement(task_parent, "task")
        _add_fields(
            task, id=task_id, name=annotation.names[0], size=frame_count, mode="interpolation",
            start_frame=0, stop_frame=frame_count - 1, source=annotation.names[0],
            subset=_SUBSET,
        )  # fmt: skip
        _add_fields(ET.SubElement(task, "original_size"), width=width, height=height)
        if not is_project:
            _add_labels(task, annotation.labels)
        for tube in annotation.tubes:
            track = ET.SubElement(
                root, "track", id=str(next(track_ids)),
                label=_replace_invalid_characters(annotation.labels[tube.label]),
                source="auto", group_id=str(tube.actor_id + 1), task_id=str(task_id),
            )  # fmt: skip
            _add_boxes(track, tube, frame_count, frame_offset)
        frame_offset += frame_count
    ET.indent(root)
    with write_file_atomically(path) as temporary_path:
        ET.ElementTree(root).write(temporary_path, encoding="utf-8", xml_declaration=True)


def _add_labels(parent: ET.Element, labels: Iterable[str]) -> None:
    element = ET.SubElement(parent, "labels")
    for label in dict.fromkeys(labels):
        _add_fields(ET.SubElement(element, "label"), name=label, type="rectangle", attributes="")


def _add_boxes(track: ET.Element, tube: Tube, frame_count: int, frame_offset: int) -> None:
    """Append the boxes, then an `outside` box, without which CVAT extends the track to the end."""
    key_frames = _select_key_frames(tube.boxes) | {len(tube.boxes)}
    boxes = [*tube.boxes.tolist(), tube.boxes[-1].tolist()][: frame_count - tube.start_frame]
    for index, box in enumerate(boxes):
        ET.SubElement(
            track, "box",
            {name: f"{value:.2f}" for name, value in zip(CORNER_ATTRIBUTES, box, strict=True)},
            frame=str(frame_offset + tube.start_frame + index),
            keyframe=str(int(index in key_frames)), outside=str(int(index == len(tube.boxes))),
            occluded="0", z_order="0",
        )  # fmt: skip


def _select_key_frames(boxes: NDArray[np.float32]) -> set[int]:
    """Return indices into `boxes`, chosen by Douglas-Peucker simplification."""
    key_frames, intervals = {0, len(boxes) - 1}, [(0, len(boxes) - 1)]
    while intervals:
        first, last = intervals.pop()
        interpolated = np.linspace(boxes[first], boxes[last], last - first + 1)
        errors = np.abs(boxes[first : last + 1] - interpolated).max(axis=1)
        if errors.max() > _KEY_FRAME_TOLERANCE_PX:
            key_frames.add(split_index := first + int(errors.argmax()))
            intervals += [(first, split_index), (split_index, last)]
    return key_frames


def _add_fields(parent: ET.Element, **fields: object) -> None:
    for tag, value in fields.items():
        ET.SubElement(parent, tag).text = _replace_invalid_characters(str(value))


def _replace_invalid_characters(text: str) -> str:
    return _INVALID_CHARACTER_PATTERN.sub("\ufffd", text)
