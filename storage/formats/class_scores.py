"""Parses the per-class scores of a table with one row per box."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tubeflow.errors import DatasetError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.formats.column_names import validate_no_unknown_identifier
from tubeflow.storage.formats.row_validation import (
    ParsedTable,
    format_unknown_label,
    normalize_label,
)

_SCORE_COLUMN_PATTERN = re.compile(r"score_(?!(?i:thr|thresh|threshold|cutoff)$).+")


def has_row_per_class(rows: ParsedTable) -> bool:
    """Return whether each row is the box of one class, given by `label` and `score`."""
    return "label" in rows and "scores" not in rows and not _find_score_columns(rows)


def parse_score_vectors(
    rows: ParsedTable, labels: Sequence[str] | None, allow_extra_labels: bool = False
) -> tuple[tuple[str, ...], NDArray]:
    """Parse the column `scores`, the columns `score_LABEL`, or the single column `score`.

    Args:
        rows: A table for which `has_row_per_class` is false.
        labels: The expected labels. None uses the table's.
        allow_extra_labels: Whether to append other labels to `labels` instead of raising.

    Returns:
        The labels, and the scores of shape (row_count, label_count).

    Raises:
        DatasetError: A score is malformed, or the labels are not the expected ones.
    """
    if "scores" in rows:
        scores = _parse_score_lists(rows, len(labels) if labels else None)
        return tuple(labels or map(str, range(scores.shape[1]))), scores
    if columns := _find_score_columns(rows):
        names = [name.removeprefix("score_") for name in columns]
        if labels and set(names) == set(map(str, range(len(labels)))) != set(labels):
            names = [labels[int(name)] for name in names]
        labels = resolve_labels(names, labels, allow_extra_labels, rows.path)
        return labels, reorder_scores(rows.parse_numbers(*columns), names, labels)
    scores = rows.parse_numbers("score")
    if labels and len(labels) > 1:
        raise rows.create_error(0, f"1 score and no label, but there are {len(labels)} labels")
    validate_no_unknown_identifier(rows.table, rows.path, "label")
    return tuple(labels or ["person"]), scores


def resolve_labels(
    names: Sequence[str], labels: Sequence[str] | None, allow_extra_labels: bool, path: Location
) -> tuple[str, ...]:
    """Return `labels`, followed by the other `names` that the file `path` has.

    Raises:
        DatasetError: A name is not in `labels`, and is misspelled or extra labels are not allowed.
    """
    all_labels = tuple(dict.fromkeys([*(labels or ()), *names]))
    if labels:
        spellings = set(map(normalize_label, labels))
        for name in all_labels[len(labels) :]:
            if not allow_extra_labels or normalize_label(name) in spellings:
                raise DatasetError(f"{path}: {format_unknown_label(name, labels)}.")
    return all_labels


def reorder_scores(scores: NDArray, column_labels: Sequence[str], labels: Sequence[str]) -> NDArray:
    """Reorder the columns of `scores` to match `labels`. A label without a column scores 0."""
    if tuple(column_labels) == tuple(labels):
        return scores
    indices = {label: index for index, label in enumerate(labels)}
    reordered = np.zeros((len(scores), len(labels)), scores.dtype)
    reordered[:, [indices[label] for label in column_labels]] = scores
    return reordered


def _find_score_columns(rows: ParsedTable) -> list[str]:
    """Return the `score_LABEL` columns. Beside `label` or `score`, they must agree with it."""
    columns = list(filter(_SCORE_COLUMN_PATTERN.fullmatch, rows.table.columns))
    if not columns or ("score" not in rows and ("label" not in rows or len(columns) > 1)):
        return columns
    if "label" in rows:
        label_columns = {f"score_{label}" for label in rows.parse_strings("label").unique()}
        return columns if label_columns <= set(columns) else []
    max_scores = rows.parse_numbers(*columns).max(axis=1)
    if len(columns) == 1 or not np.allclose(max_scores, rows.parse_numbers("score")[:, 0], 0, 0.01):
        raise DatasetError(
            f"{rows.path} has both score and {columns[0]}, so its labels are ambiguous. Remove "
            "score if each score_LABEL column is a class; otherwise remove those columns."
        )
    return columns


def _parse_score_lists(rows: ParsedTable, label_count: int | None) -> NDArray[np.float64]:
    cells = rows.table["scores"]
    scores = np.empty((0, 0))
    for row_index, cell in enumerate(cells):
        values = cell.strip("[]() ").replace(",", " ").split() if isinstance(cell, str) else cell
        if np.ndim(values) != 1 or not len(values):
            raise rows.create_error(row_index, "scores is not a list of numbers")
        if row_index == 0:
            scores = np.empty((len(cells), label_count or len(values)))
        if len(values) != scores.shape[1]:
            cause = f"{len(values)} scores, but there are {scores.shape[1]} labels"
            raise rows.create_error(row_index, cause)
        try:
            scores[row_index] = values
        except (TypeError, ValueError):
            raise rows.create_error(row_index, "scores is not a list of numbers") from None
    return scores
