"""The parsers of AVA's CSV files and label maps (Gu et al., 2018)."""

import re

import numpy as np
import pandas as pd

from tubeflow.errors import DatasetError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.formats.headerless_text import decode_lines, parse_headerless_files
from tubeflow.storage.formats.row_validation import MAX_NORMALIZED_COORDINATE, ParsedTable
from tubeflow.storage.store.schemas import CORNERS

#: The key of an annotated frame: a video ID, and a time in whole seconds.
KEY_FRAME_COLUMNS = ["video", "timestamp"]
#: The columns of the returned tables. Corners are fractions of the frame's width and height.
BOX_COLUMNS = [*KEY_FRAME_COLUMNS, *CORNERS, "class_id", "score"]


def read_label_map(path: Location) -> dict[int, str]:
    """Return the class names by ID, from a .pbtxt file of `item` or `label` messages.

    Raises:
        DatasetError: The file is missing or malformed.
    """
    text = "".join(decode_lines(path, _read_file(path)))
    names = {}
    for message in re.findall(r"\{([^{}]*)\}", re.sub(r"(?m)^\s*#.*", "", text)):
        name = re.search(r"""\bname\s*:\s*(["'])((?:\\.|.)+?)\1""", message)
        class_id = re.search(r"\b(?:label_)?id\s*:\s*(\d+)", message)
        if not name or not class_id or int(class_id[1]) in names:
            raise DatasetError(
                f"{path}: {' '.join(message.split())[:80]!r} requires a name and a unique id."
            )
        names[int(class_id[1])] = re.sub(r"\\(.)", r"\1", name[2])
    if not names or len(set(names.values())) < len(names) or text.count("{") > text.count("}"):
        raise DatasetError(
            f'{path} is not a label map. Expected messages such as item {{ name: "sit" id: 11 }}, '
            "with distinct names."
        )
    return dict(sorted(names.items()))


def read_key_frames(path: Location) -> pd.DataFrame:
    """Return the KEY_FRAME_COLUMNS of every row, including the rows that have no box.

    Raises:
        DatasetError: The file is missing or malformed.
    """
    return _parse_key_frames(_parse_rows(path))


def read_boxes(path: Location, *, has_scores: bool) -> pd.DataFrame:
    """Read rows of `video, timestamp, x1, y1, x2, y2, class_id, last` as BOX_COLUMNS.

    Args:
        path: The CSV file.
        has_scores: Whether `last` is a score. In ground truth it is a person ID, and scores are 1.

    Raises:
        DatasetError: The file is missing or malformed.
    """
    rows = _parse_rows(path)
    has_box = rows.table[BOX_COLUMNS[2:]].notna().any(axis=1)
    rows = ParsedTable(rows.table[has_box], path, rows.format_location)
    boxes, class_ids = rows.parse_numbers(*CORNERS), rows.parse_numbers("class_id")[:, 0]
    for is_invalid, cause in (
        ((np.abs(boxes) > MAX_NORMALIZED_COORDINATE).any(axis=1), "corners must be from 0 to 1"),
        ((boxes[:, 2:] < boxes[:, :2]).any(axis=1), "the box is inverted (x2 < x1 or y2 < y1)"),
        ((class_ids < 1) | (class_ids % 1 != 0), "class_id must be an integer from 1"),
    ):
        if is_invalid.any():
            raise rows.create_error(int(is_invalid.argmax()), cause)
    return _parse_key_frames(rows).assign(
        **dict(zip(CORNERS, boxes.T, strict=True)),
        class_id=class_ids.astype(np.int64),
        score=rows.parse_numbers("score")[:, 0] if has_scores else 1.0,
    )


def _read_file(path: Location) -> bytes:
    if not path.is_file():
        raise DatasetError(f"{path} is not a file.")
    return path.read_bytes()


def _parse_rows(path: Location) -> ParsedTable:
    files = [(path, _read_file(path))]
    rows, _ = parse_headerless_files(path, files, BOX_COLUMNS, min_field_count=2)
    return rows


def _parse_key_frames(rows: ParsedTable) -> pd.DataFrame:
    timestamps = rows.parse_numbers("timestamp")[:, 0]
    if (is_invalid := (timestamps < 0) | (timestamps % 1 != 0)).any():
        raise rows.create_error(int(is_invalid.argmax()), "timestamp must be in whole seconds")
    return pd.DataFrame(
        {"video": rows.parse_strings("video"), "timestamp": timestamps.astype(np.int64)}
    )
