"""A parsed table whose validation errors name the source file and row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ojla.validation import MAX_BOXES_PER_FRAME, MAX_SCORE, find_first_invalid_row
from tubeflow.errors import DatasetError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.formats.column_names import validate_no_unknown_identifier

#: Rejects an ID column that was mistaken for the label column.
MAX_LABEL_COUNT = 2000
#: Detectors do not clip their boxes, so a normalized coordinate can exceed 1.
MAX_NORMALIZED_COORDINATE = 1.5
#: An integer that was written as a float.
_INTEGER_PATTERN = r"^(-?[0-9]+)\.0+$"


@dataclass(frozen=True)
class ParsedTable:
    """Imported rows, with 0-based frames and boxes as x1, y1, x2, y2.

    The methods raise DatasetError for a missing column or for the first invalid row.

    Attributes:
        format_location: Maps a value of `table.index` to its file and row.
        first_label_number: The number of the first class, if labels are numeric.
        has_video_names: False if there is one video, which is named after the file.
        frame_rates: The frame rates that the format declares, by video name.
    """

    table: pd.DataFrame
    path: Location
    format_location: Callable[[int], str]
    first_label_number: int = 0
    has_video_names: bool = True
    frame_rates: Mapping[str, float] = field(default_factory=dict)

    def __contains__(self, column: str) -> bool:
        return column in self.table

    def create_error(self, row_index: int, cause: str) -> DatasetError:
        """Return an error located at the 0-based position `row_index` of `table`."""
        return DatasetError(f"{self.format_location(self.table.index[row_index])}: {cause}.")

    def validate_columns(self, *columns: str) -> None:
        """Check that all of `columns` exist."""
        if missing_columns := [name for name in columns if name not in self]:
            raise DatasetError(
                f"{self.path} has no column {', '.join(missing_columns)}. Its header, which must "
                f"precede the data, has: {', '.join(self.table.columns)[:200]}."
            )

    def validate_detections(self, frames: NDArray, boxes: NDArray, scores: NDArray) -> None:
        """Check that the linker accepts every row, and that the boxes are in pixels."""
        if invalid_row := find_first_invalid_row(frames, boxes, scores):
            row_index, cause = invalid_row
            if cause.startswith("score") and (scores.min() < 0 or scores.max() > MAX_SCORE):
                cause += ". Divide percentages by 100, or map logits with 1 / (1 + exp(-score))"
            raise self.create_error(row_index, cause)
        if len(boxes) and np.abs(boxes).max() < MAX_NORMALIZED_COORDINATE and (boxes % 1).any():
            raise DatasetError(
                f"{self.path} has normalized boxes, from 0 to 1. Convert them to pixels: multiply "
                "x1 and x2 by the frame width, and y1 and y2 by the frame height."
            )

    def validate_box_counts(self, frames: NDArray, indices: NDArray) -> None:
        """Check that the rows `indices`, of one video, have at most MAX_BOXES_PER_FRAME a frame."""
        _, first_rows, counts = np.unique(frames[indices], return_index=True, return_counts=True)
        if counts.max(initial=0) > MAX_BOXES_PER_FRAME:
            cause = f"this frame has {counts.max()} boxes; the maximum is {MAX_BOXES_PER_FRAME}"
            raise self.create_error(indices[first_rows[counts.argmax()]], cause)

    def parse_numbers(self, *columns: str) -> NDArray:
        """Return `columns` as finite float64 values of shape (row_count, len(columns))."""
        self.validate_columns(*columns)
        cells = self.table[list(columns)]
        numbers = np.empty(cells.shape)
        for column_index, name in enumerate(columns):
            try:  # Faster than `to_numeric`, which locates the invalid cells.
                values = cells[name].astype("float64[pyarrow]")
            except (ValueError, TypeError, NotImplementedError):
                values = pd.to_numeric(cells[name].astype("string"), errors="coerce")
            numbers[:, column_index] = values.to_numpy(np.float64, na_value=np.nan)
        for row_index, column_index in np.argwhere(~np.isfinite(numbers))[:1]:
            value = cells.iat[row_index, column_index]
            cause = "missing or NaN" if pd.isna(value) else f"'{value}', not a finite number"
            raise self.create_error(row_index, f"{columns[column_index]} is {cause}")
        return numbers

    def parse_strings(self, column: str) -> pd.Series:
        """Return `column` as stripped, non-empty strings. Equivalent Unicode forms are unified."""
        self.validate_columns(column)
        strings = self.table[column].astype("string").str.strip().str.strip("\0").fillna("")
        if (is_empty := (strings == "").to_numpy(bool)).any():
            raise self.create_error(int(is_empty.argmax()), f"{column} is missing")
        first_forms: dict[str, str] = {}
        for value in strings.unique():
            if "\0" in value:
                row_index = int((strings == value).to_numpy(bool).argmax())
                raise self.create_error(row_index, f"{column} {value!r} has a NUL character")
            if (first_form := first_forms.setdefault(normalize("NFC", value), value)) != value:
                strings = strings.mask(strings == value, first_form)
        return strings

    def parse_actor_ids(self, column: str) -> NDArray[np.int64]:
        """Keep integer IDs and number other IDs. A missing or negative ID becomes -1."""
        codes, values = pd.factorize(self.table[column].astype("string").str.strip().fillna(""))
        values = values.str.replace(_INTEGER_PATTERN, r"\1", regex=True)
        is_missing = np.asarray(values.str.fullmatch(r"-[0-9]+|"), bool)
        values = values.where(~is_missing, "0")
        is_numeric = values.str.fullmatch(r"[0-9]{1,9}").all()
        ids = values.to_numpy(int) if is_numeric else values.factorize()[0]
        return np.where(is_missing, -1, ids)[codes]

    def group_rows_by_video(self) -> dict[str, NDArray[np.int64]]:
        """Return each video's row indices. Without a `video` column, the name is the file stem."""
        if "video" not in self:
            validate_no_unknown_identifier(self.table, self.path, "video")
            return {self.path.stem: np.arange(len(self.table))}
        names = self.parse_strings("video")
        return names.groupby(names.to_numpy(), sort=False).indices

    def parse_labels(
        self, labels: Sequence[str] | None, allow_extra_labels: bool = False
    ) -> tuple[tuple[str, ...], NDArray[np.int64]]:
        """Parse the `label` column, whose values are names or class numbers.

        Args:
            labels: The expected labels. None uses the column's sorted unique values.
            allow_extra_labels: Whether to append other names to `labels` instead of raising.

        Returns:
            The labels, and each row's index into them, of shape (row_count,).
        """
        strings = self.parse_strings("label").str.replace(_INTEGER_PATTERN, r"\1", regex=True)
        codes, values = pd.factorize(strings)
        indices = {label: index for index, label in enumerate(labels or ())}
        numbers = range(self.first_label_number, self.first_label_number + len(indices))
        accepts_numbers = bool(labels) and not all(map(str.isdecimal, indices))
        if accepts_numbers:
            indices = {str(number): index for index, number in enumerate(numbers)} | indices
        extra_labels = [value for value in values if value not in indices]
        if len(extra_labels) > MAX_LABEL_COUNT:
            raise DatasetError(
                f"{self.path} has {len(values)} labels; the maximum is {MAX_LABEL_COUNT}. "
                "Check that the label column does not contain IDs."
            )
        spellings = {normalize_label(label): label for label in labels or ()}
        for value in extra_labels:
            first_spelling = spellings.setdefault(normalize_label(value), value)
            if first_spelling != value:
                cause = f"label {value!r} is another spelling of {first_spelling!r}"
            elif labels and (not allow_extra_labels or (accepts_numbers and value.isdecimal())):
                cause = format_unknown_label(value, labels)
                cause += f", or a number from {numbers[0]} to {numbers[-1]}" * accepts_numbers
            else:
                continue
            raise self.create_error(int((strings == value).to_numpy(bool).argmax()), cause)
        extra_labels.sort(key=int if all(map(str.isdecimal, extra_labels)) else str)
        indices |= {label: index for index, label in enumerate(extra_labels, len(numbers))}
        label_indices = np.array([indices[value] for value in values], np.int64)[codes]
        return (*(labels or ()), *extra_labels), label_indices


def normalize_label(label: str) -> str:
    """Return a key that is equal for spellings that differ in case, spacing or Unicode form."""
    return "_".join(normalize("NFKC", label).casefold().rstrip(".").split())


def format_unknown_label(label: str, labels: Sequence[str]) -> str:
    """Return the error text for a `label` that is not in `labels`."""
    examples = ", ".join(labels[:4]) + (", ..." if len(labels) > 4 else "")
    return f"unknown label {label!r}; expected one of {examples}"
