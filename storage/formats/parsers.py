"""Parsers of Parquet, CSV, MOT, YOWO and MATLAB files of detections or tubes."""

import itertools
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tubeflow.errors import DatasetError
from tubeflow.storage.formats.column_names import list_spellings, normalize_columns, normalize_name
from tubeflow.storage.formats.headerless_text import (
    FileContent,
    convert_to_zero_based,
    parse_headerless_files,
    split_lines,
)
from tubeflow.storage.formats.mot import MOT_COLUMNS, parse_mot
from tubeflow.storage.formats.row_validation import ParsedTable
from tubeflow.storage.store.schemas import CORNERS

_YOWO_FILE_PATTERN = re.compile(r".+_\d+\.txt")
_CSV_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50


def read_rows(path: Path) -> ParsedTable:
    """Parse a file by its suffix, or a directory by its files.

    Raises:
        DatasetError: `path` does not exist, has an unsupported format, or is malformed.
    """
    suffix = path.suffix.lower()
    if not path.exists():
        raise DatasetError(f"{path} does not exist.")
    if path.is_dir():
        if any(path.glob("*.parquet")):
            return _parse_parquet(path)
        files = [*path.glob("det/det.txt"), *path.glob("*/det/det.txt")] or [*path.glob("*.txt")]
        return _parse_text_files(path, ((file, file.read_bytes()) for file in sorted(files)))
    if suffix in (".tar", ".tgz") or path.name.lower().endswith(".tar.gz"):
        return _parse_text_files(path, _read_tar_members(path))
    if suffix in (".parquet", ".pq"):
        return _parse_parquet(path)
    if suffix in (".csv", ".tsv"):
        return _parse_csv(path)
    if suffix == ".mat":
        return _parse_matlab(path)
    if suffix == ".txt":
        contents = [(path, path.read_bytes())]
        _validate_not_ultralytics(path, _sample_rows(contents))
        return parse_mot(path, contents)
    raise DatasetError(
        f"{path} has an unsupported format. Use .parquet, .csv, .tsv, .mat, MOT's .txt, "
        "or a directory or .tar.gz of YOWO's files."
    )


def _parse_parquet(path: Path) -> ParsedTable:
    try:
        table = pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise DatasetError(f"{path} cannot be read as Parquet: {error}") from error
    table = normalize_columns(table.reset_index(drop=not any(table.index.names)), path)
    return ParsedTable(
        table, path, lambda index: f"{path}, row {index + 1}", has_video_names="video" in table
    )


def _parse_csv(path: Path) -> ParsedTable:
    try:
        with path.open(encoding="utf-8-sig") as file:
            header_index, separator = _find_header(list(itertools.islice(file, _MAX_TITLE_LINES)))
            file.seek(0)
            for _ in range(header_index):
                file.readline()
            cells = pd.read_csv(
                file, sep=separator, header=None, dtype=str, keep_default_na=False, na_values=[""],
                skipinitialspace=True, skip_blank_lines=False,
            )  # fmt: skip
    except UnicodeDecodeError:
        raise DatasetError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise DatasetError(f"{path} cannot be read as CSV: {str(error).strip()}") from error
    table = normalize_columns(cells[1:].set_axis(cells.iloc[0].fillna(""), axis=1), path)
    table = table.dropna(how="all")
    for name in table.columns.intersection(["video", "label"]):
        # Remove the apostrophe that escapes a spreadsheet formula.
        table[name] = table[name].str.replace(r"^'(?='*[=+\-@\t\r])", "", regex=True)
    numeric_columns = table.columns.difference(["video", "label", "scores"])
    if separator == ";" and not any(
        table[name].str.contains(".", regex=False).any() for name in numeric_columns
    ):
        for name in numeric_columns:  # Decimal commas.
            table[name] = table[name].str.replace(",", ".")
    return ParsedTable(
        table, path, lambda index: f"{path}, row {header_index + index + 1}",
        has_video_names="video" in table,
    )  # fmt: skip


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """Return the header's line index and separator. A title, comments or `sep=` may precede it."""
    spellings = {*list_spellings("x1"), *list_spellings("start_s")}
    for index, line in enumerate(lines):
        if spellings & set(map(normalize_name, re.split(f'["{_CSV_SEPARATORS}]', line))):
            return index, max(_CSV_SEPARATORS, key=line.count)
    return 0, max(_CSV_SEPARATORS, key="".join(lines[:1]).count)


def _parse_text_files(path: Path, contents: Iterable[FileContent]) -> ParsedTable:
    """Parse one MOT file per video, or one YOWO file per frame."""
    files = [(file, data) for file, data in contents if file.match("[!.]*.txt")]
    yowo_files = [(file, data) for file, data in files if _YOWO_FILE_PATTERN.fullmatch(file.name)]
    sample_rows = _sample_rows(yowo_files or files)
    _validate_not_ultralytics(path, sample_rows)
    if sample_rows and min(map(len, sample_rows)) >= len(MOT_COLUMNS):
        return parse_mot(path, files)
    if yowo_files:
        return _parse_yowo(path, yowo_files)
    if files:
        return parse_mot(path, files)
    raise DatasetError(f"{path} contains no Parquet, det/det.txt or VIDEO_FRAME.txt files.")


def _sample_rows(files: Sequence[FileContent]) -> list[list[str]]:
    """Return the fields of the first rows, which identify the format."""
    rows = (fields for file, data in files for _, fields in split_lines(file, data))
    return list(itertools.islice(rows, 100))


def _validate_not_ultralytics(path: Path, sample_rows: Sequence[Sequence[str]]) -> None:
    """Reject YOLO labels, which have as many fields as YOWO's or MOT's rows."""
    values = pd.to_numeric([field for row in sample_rows for field in row[1:5]], errors="coerce")
    if len(values) == 4 * len(sample_rows) > 0 and ((values >= 0) & (values <= 1)).all():
        raise DatasetError(
            f"{path} has Ultralytics YOLO labels (class, cx, cy, w, h), which are normalized and "
            "lack the frame size. Write a CSV file with the columns video, frame, x1, y1, x2, y2, "
            "label and score instead, with the pixel coordinates of `result.boxes.xyxy`."
        )


def _parse_yowo(path: Path, files: Sequence[FileContent]) -> ParsedTable:
    """Parse `VIDEO_FRAME.txt` files of `class score x1 y1 x2 y2`; frames and classes start at 1."""
    rows, file_indices = parse_headerless_files(path, files, ("label", "score", *CORNERS))
    video_names, frame_numbers = zip(*(file.stem.rsplit("_", 1) for file, _ in files), strict=True)
    frames = convert_to_zero_based(rows, np.array(frame_numbers, float)[file_indices])
    table = rows.table.assign(video=np.array(video_names, object)[file_indices], frame=frames)
    return replace(rows, table=table, first_label_number=1)


def _read_tar_members(path: Path) -> Iterator[FileContent]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.isfile() and (file := archive.extractfile(member)):
                    yield path / member.name, file.read()
    except (tarfile.TarError, EOFError, OSError) as error:
        raise DatasetError(f"{path} is truncated, or is not a tar archive.") from error


def _parse_matlab(path: Path) -> ParsedTable:
    """Parse the OJLA authors' `xmld`: 1-based frames and classes, and boxes as x, y, w, h."""
    from scipy.io import loadmat  # Slow to import.
    from scipy.io.matlab import MatReadError

    try:
        tubes = list(_parse_matlab_tubes(loadmat(path)["xmld"].ravel()))
        columns = {name: np.concatenate([tube[name] for tube in tubes]) for name in tubes[0]}
    except (
        LookupError, MatReadError, NotImplementedError, OSError, TypeError, ValueError
    ) as error:  # fmt: skip
        raise DatasetError(
            f"{path} has no variable xmld with the fields videoName, score, class, framenr.fnr "
            f"and boxes.bxs ({type(error).__name__}: {error})."
        ) from error

    def format_location(row_index: int) -> str:
        video, tube_id, frame = (columns[name][row_index] for name in ("video", "tube_id", "frame"))
        return f"{path}, video {video}, tube {tube_id}, frame {frame + 1:g}"

    return ParsedTable(pd.DataFrame(columns), path, format_location, first_label_number=1)


def _parse_matlab_tubes(videos: NDArray) -> Iterator[dict[str, NDArray]]:
    for video in videos:
        for index, score in enumerate(video["score"].ravel()):
            frames = video["framenr"].ravel()[index]["fnr"].ravel().astype(float) - 1
            boxes = video["boxes"].ravel()[index]["bxs"].astype(float)
            x, y, width, height = boxes.reshape(len(frames), 4).T
            constants = {"video": video["videoName"].item(), "tube_id": index + 1, "score": score}
            constants |= {"tube_score": score, "label": int(video["class"].ravel()[index])}
            # The authors' evaluator adds 1 to each of x, y, w and h, and its pixels are 1-based.
            yield {"frame": frames, "x1": x, "y1": y, "x2": x + width + 1, "y2": y + height + 1} | {
                name: np.full(len(frames), value) for name, value in constants.items()
            }
