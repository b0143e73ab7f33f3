"""Splits text files that have no header, such as MOT's, YOWO's and AVA's, into fields."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tubeflow.errors import DatasetError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.formats.row_validation import ParsedTable

#: A file's path, which may be inside an archive, and its content.
type FileContent = tuple[Path, bytes]

_ROW_BATCH_SIZE = 50_000


def decode_lines(path: Location, data: bytes) -> Iterator[str]:
    """Yield the lines of the content `data` of the file `path`, or raise DatasetError."""
    try:
        yield from io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
    except UnicodeDecodeError:
        raise DatasetError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def split_lines(path: Location, data: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based number and the fields of each line that is not blank or a comment.

    Raises:
        DatasetError: `data` is not UTF-8.
    """
    for line_number, line in enumerate(decode_lines(path, data), 1):
        line = line.rstrip(",; \t\n").lstrip(" ")
        if not line.strip('",; ') or line.startswith(("#", "sep=")):
            continue
        separator = ";" if ";" in line else "," if "," in line else None
        if '"' in line and separator:
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        else:
            fields = line.replace('"', "").split(separator)
        if separator == ";":  # A comma is then a decimal separator.
            fields = [field.replace(",", ".") for field in fields]
        yield line_number, fields


def parse_headerless_files(
    path: Location,
    files: Sequence[tuple[Location, bytes]],
    columns: Sequence[str],
    *,
    min_field_count: int | None = None,
    allow_extra_fields: bool = False,
) -> tuple[ParsedTable, NDArray[np.int64]]:
    """Parse the lines of all files as one table of strings.

    Args:
        path: The file, directory or archive that contains `files`.
        files: The files to parse.
        columns: The names of the fields.
        min_field_count: The fields after this many are optional. None requires all of `columns`.
        allow_extra_fields: Whether to ignore fields after `columns`.

    Returns:
        The table, and each row's index into `files`.

    Raises:
        DatasetError: A file is not UTF-8, or a line has too few or too many fields.
    """
    required_columns = columns[:min_field_count]
    batches = []
    records: list[list[object]] = []

    def flush_records() -> None:
        batch = pd.DataFrame(records, columns=["file", "line", *columns])
        batches.append(batch.astype({"file": int, "line": int} | dict.fromkeys(columns, "string")))
        records.clear()

    for file_index, (file, data) in enumerate(files):
        for line_number, fields in split_lines(file, data):
            padding = len(columns) - len(fields)
            if len(fields) < len(required_columns) or (padding < 0 and not allow_extra_fields):
                expected = ", ".join(columns if padding < 0 else required_columns)
                raise DatasetError(
                    f"{file}, row {line_number}: expected {expected}, "
                    f"not {' '.join(fields)[:80]!r}."
                )
            records.append([file_index, line_number, *fields[: len(columns)], *[None] * padding])
            if len(records) == _ROW_BATCH_SIZE:
                flush_records()
    flush_records()
    table = pd.concat(batches, ignore_index=True)
    file_indices, line_numbers = table.pop("file").to_numpy(), table.pop("line").to_numpy()
    paths = [file for file, _ in files]

    def format_location(row_index: int) -> str:
        return f"{paths[file_indices[row_index]]}, row {line_numbers[row_index]}"

    return ParsedTable(table, path, format_location), file_indices


def convert_to_zero_based(rows: ParsedTable, frames: NDArray[np.float64]) -> NDArray[np.float64]:
    """Subtract 1 from each row's frame number, or raise DatasetError if one is below 1."""
    if (frames < 1).any():
        cause = f"frame {frames.min():g} is invalid; frames start at 1 in this format"
        raise rows.create_error(int(frames.argmin()), cause)
    return frames - 1
