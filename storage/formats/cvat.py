"""The reader of the XML format "CVAT for video 1.1"."""

import itertools
import re
import xml.etree.ElementTree as ET
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring
from numpy.typing import NDArray

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.formats.annotations import (
    PERSON_LABELS,
    VideoAnnotation,
    clip_tube,
    interpolate_tube,
)

CORNER_ATTRIBUTES = ("xtl", "ytl", "xbr", "ybr")
_ACTION_ATTRIBUTE_PATTERN = re.compile(r"(?i)(action|activity|behaviou?r)([ _-]?(type|label))?")
#: Attribute values that name no action, in lower case.
_EMPTY_VALUES = ("", "none", "false", "no_action", "no action", "__undefined__")
_MAX_SINGLE_FRAME_TRACKS = 2


def read_cvat(path: Path, fallback_name: str) -> list[VideoAnnotation]:
    """Read the export of a task, job or project, as one annotation per task.

    Args:
        path: An .xml file, or a .zip archive that contains annotations.xml.
        fallback_name: The video name to try after the task's source and name.

    Raises:
        DatasetError: The file is malformed, or has shapes other than rectangle tracks.
    """
    root = _parse_xml(path)
    if root.find("image") is not None:
        raise DatasetError(f'{path} has no tracks. In CVAT, export as "CVAT for video 1.1".')
    tasks = (
        root.findall("meta/project/tasks/task")
        or root.findall("meta/task")
        or root.findall("meta/job")
        or [ET.Element("")]
    )
    is_project = len(tasks) > 1
    _validate_no_ignored_attribute(path, root)
    tracks_by_task = defaultdict(list)
    for track in root.iter("track"):
        tracks_by_task[track.get("task_id") if is_project else None].append(track)

    annotations = []
    frame_offsets: Counter[str] = Counter()  # Frame numbers accumulate over a subset's tasks.
    for task in tasks:

        def get_field(field: str, task: ET.Element = task) -> str:
            return (task.findtext(field) or root.findtext(f"meta/{field}") or "").strip()

        tracks = tracks_by_task.pop(get_field("id") if is_project else None, [])
        subset = get_field("subset")
        try:
            frame_step = int(get_field("frame_filter").removeprefix("step=") or 1)
            start_frame, frame_count, width, height = (
                int(get_field(field) or 0)
                for field in ("start_frame", "size", "original_size/width", "original_size/height")
            )
            last_frame = get_field("stop_frame")
            frames = range(start_frame, int(last_frame) + 1) if last_frame else None
            labels: list[str] = []
            tubes = list(_parse_tracks(tracks, labels, frame_offsets[subset], frame_step, frames))
            _validate_no_shapes(tubes, labels, frame_step)
        except ValueError as error:
            raise DatasetError(f"{path}: {error}.") from error
        frame_offsets[subset] += start_frame + frame_step * frame_count
        names = tuple(filter(None, (get_field("source"), get_field("name"))))
        if not (is_project and names):
            names += (fallback_name,)
        size = (width, height) if width and height else None
        annotations.append(
            VideoAnnotation(
                names, labels, tubes, size, annotated_frames=frames, uses_stored_pixels=True
            )
        )
    if tracks_by_task:
        task_id = next(iter(tracks_by_task))
        raise DatasetError(f"{path} has tracks with task_id {task_id}, which matches no task.")
    return annotations


def _parse_xml(path: Path) -> ET.Element:
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                root = fromstring(archive.read("annotations.xml"))
        else:
            root = fromstring(path.read_bytes().lstrip())
    except (
        ET.ParseError, DefusedXmlException, zipfile.BadZipFile, LookupError, ValueError
    ) as error:  # fmt: skip
        raise DatasetError(f"{path} cannot be read as CVAT's XML: {error}.") from error
    if root.tag != "annotations":
        raise DatasetError(
            f"{path} is not CVAT's XML: its root element is <{root.tag}>, not <annotations>."
        )
    return root


def _validate_no_ignored_attribute(path: Path, root: ET.Element) -> None:
    """Reject a file whose tracks are all people, and whose actions may be in another attribute."""
    labels = {track.get("label", "").strip().lower() for track in root.iter("track")}
    if not labels <= set(PERSON_LABELS):
        return
    names = {
        attribute.get("name", "")
        for attribute in root.iterfind("track//attribute")
        if (value := (attribute.text or "").strip().lower()) not in _EMPTY_VALUES
        and not value.isdecimal()
    }
    if names and not any(map(_ACTION_ATTRIBUTE_PATTERN.fullmatch, names)):
        raise DatasetError(
            f"{path}: every track has the label {min(labels)!r}, and it is unknown whether the "
            f"attribute {min(names)!r} is the action. Label each track with its action, or put the "
            "action's name in an attribute named action."
        )


def _validate_no_shapes(tubes: Sequence[Tube], labels: Sequence[str], frame_step: int) -> None:
    """Reject shapes, each of which CVAT exports as a track of one frame."""
    tube_counts, start_frames = Counter(tube.label for tube in tubes), defaultdict(list)
    for tube in tubes:
        if len(tube.boxes) <= frame_step:
            start_frames[tube.label].append(tube.start_frame)
    for label, frames in start_frames.items():
        if len(set(frames)) > _MAX_SINGLE_FRAME_TRACKS and 2 * len(frames) > tube_counts[label]:
            raise DatasetError(
                f"{len(frames)} rectangles of {labels[label]!r} last one frame each, so they were "
                "drawn as shapes. In CVAT, draw tracks, or join the shapes with Merge"
            )


def _parse_tracks(
    tracks: Sequence[ET.Element],
    labels: list[str],
    frame_offset: int,
    frame_step: int,
    annotated_frames: range | None,
) -> Iterator[Tube]:
    """Yield a tube per interval in which a track has one action, and append it to `labels`.

    The tracks of a group share an actor ID.
    """
    actor_ids: dict[str | int, int] = {}
    for track_index, track in enumerate(tracks):
        group_id = track.get("group_id", "0")
        actor_id = actor_ids.setdefault(
            track_index if group_id == "0" else group_id, len(actor_ids)
        )
        try:
            for label, rows in _split_track(track, frame_step):
                if label not in labels:
                    labels.append(label)
                frames = rows[:, 0] - frame_offset
                tube = interpolate_tube(labels.index(label), frames, rows[:, 1:], actor_id)
                stop_frame = tube.stop_frame - 1
                if annotated_frames:  # The last step of a task may be incomplete.
                    stop_frame = min(stop_frame, max(annotated_frames.stop, int(frames[-2]) + 1))
                yield from filter(None, [clip_tube(tube, range(stop_frame))])
        except (KeyError, ValueError) as error:
            cause = f"a box lacks {error}" if isinstance(error, KeyError) else error
            raise DatasetError(f"track {track.get('id', track_index)}: {cause}") from error


def _split_track(track: ET.Element, frame_step: int) -> Iterator[tuple[str, NDArray]]:
    """Yield each interval's label and rows of frame, x1, y1, x2, y2.

    The last row is the exclusive end, towards which CVAT interpolates.
    """
    if not track.get("label", "").strip():
        raise DatasetError("it has no label")
    if unsupported_tags := {shape.tag for shape in track} - {"box", "attribute"}:
        raise DatasetError(
            f"it has a <{unsupported_tags.pop()}>, and only rectangles are supported"
        )
    boxes = sorted(track.findall("box"), key=lambda box: int(box.attrib["frame"]))
    rows = [(int(box.attrib["frame"]), *_parse_box(box)) for box in boxes]
    if rows:
        rows.append((rows[-1][0] + frame_step, *rows[-1][1:]))
    action = _find_action(track, track.attrib["label"].strip())
    box_labels = []
    for box in boxes:
        action = _find_action(box, action)
        box_labels.append("" if box.get("outside") == "1" else action)
    stop = 0
    for label, group in itertools.groupby(box_labels):
        start, stop = stop, stop + len(list(group))
        if label:
            yield label, np.array(rows[start : stop + 1])


def _find_action(element: ET.Element, default: str) -> str:
    """Return the value of the action attribute, "" for no action, or `default` without one."""
    for attribute in element.iterfind("attribute"):
        if _ACTION_ATTRIBUTE_PATTERN.fullmatch(attribute.get("name", "")):
            value = (attribute.text or "").strip()
            return "" if value.lower() in _EMPTY_VALUES else value
    return default


def _parse_box(box: ET.Element) -> Sequence[float]:
    """Return x1, y1, x2, y2; for a rotated rectangle, those of its axis-aligned bounding box."""
    corners = [float(box.attrib[name]) for name in CORNER_ATTRIBUTES]
    if not (angle := np.radians(float(box.get("rotation", 0)))):
        return corners
    top_left, bottom_right = np.reshape(corners, (2, 2))
    cos, sin = abs(np.cos(angle)), abs(np.sin(angle))
    centre = (top_left + bottom_right) / 2
    half_size = np.array([[cos, sin], [sin, cos]]) @ (bottom_right - top_left) / 2
    return [*(centre - half_size), *(centre + half_size)]
