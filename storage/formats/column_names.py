"""The canonical names of imported columns, and the aliases that other tools use."""

import re
from pathlib import Path

import pandas as pd

from tubeflow.errors import DatasetError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store.schemas import CORNERS

#: The optional columns of a table with one row per box.
OPTIONAL_COLUMNS = ("no_action", "start_s", "stop_s", "shot")
CANONICAL_COLUMNS = (
    "video", "frame", *CORNERS, "label", "score", "scores", "tube_id", "tube_score", "actor_id",
    *OPTIONAL_COLUMNS,
)  # fmt: skip

#: A table may have only one of a canonical name and its aliases.
_ALIASES = {
    "frame": "frame_id",
    "label": "class class_name category action",
    "score": "confidence conf",
}
#: If a column is still missing, the first of these that the table has is used.
_FALLBACK_ALIASES = {
    "video": "video_name video_path video_file video_id clip clip_name clip_id sequence",
    "frame": "frame_index frame_idx frame_number frame_num frame_no",
    "x1": "xmin xtl left",
    "y1": "ymin ytl top",
    "x2": "xmax xbr right",
    "y2": "ymax ybr bottom",
    "label": "label_name action_name category_name class_id category_id action_id label_id cls",
    "score": "prob probability confidence_score",
    "actor_id": "track_id tracker_id person_id",
}
#: Columns that cannot identify a video or a class.
_MEASUREMENT_PATTERN = re.compile(
    r"(?i)score_.*|[whxy]|c[xy]|(.*_)?(id|index|width|height|area|fps|time|timestamp)(?<!_id)(_m?s)?"
)


def normalize_name(name: object) -> str:
    """Return `name` without case and separators, so that `Video ID` equals `videoId`."""
    return re.sub(r"[\s_-]+", "", str(name)).lower()


def list_spellings(column: str) -> list[str]:
    """Return the normalized names of a canonical `column`, in order of precedence."""
    aliases = f"{column} {_ALIASES.get(column, '')} {_FALLBACK_ALIASES.get(column, '')}"
    return [normalize_name(alias) for alias in aliases.split()]


def normalize_columns(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Apply the canonical column names, and drop unnamed columns and empty optional ones.

    Raises:
        DatasetError: Two columns have the same canonical name.
    """
    canonical_names = {
        normalize_name(alias): column
        for column in CANONICAL_COLUMNS
        for alias in (column, *_ALIASES.get(column, "").split())
    }
    names = [
        canonical_names.get(normalize_name(name))
        or re.sub(r"(?i)^score[_ ]", "score_", str(name).strip())
        for name in table.columns
    ]
    indices = {normalize_name(name): index for index, name in enumerate(names)}
    for column in _FALLBACK_ALIASES:
        if spelling := next(filter(indices.__contains__, list_spellings(column)), None):
            names[indices[spelling]] = column
    table = table.set_axis(names, axis=1).drop(columns="", errors="ignore")
    if (is_duplicate := table.columns.duplicated()).any():
        raise DatasetError(
            f"{path} has two columns for {table.columns[is_duplicate][0]}. Remove one."
        )
    optional_columns = table.columns.intersection([*OPTIONAL_COLUMNS, "actor_id"])
    return table.drop(columns=[name for name in optional_columns if table[name].isna().all()])


def validate_no_unknown_identifier(
    table: pd.DataFrame, path: Location, missing_column: str
) -> None:
    """Check that no unrecognized column could be `missing_column`, `video` or `label`.

    Ignoring such a column would merge videos or classes. A candidate has text or integers, and
    repeats its values.

    Raises:
        DatasetError: `table` has such a column.
    """
    known_names = {name for column in CANONICAL_COLUMNS for name in list_spellings(column)}
    for name in table.columns:
        if normalize_name(name) in known_names or _MEASUREMENT_PATTERN.fullmatch(name):
            continue
        cells = table[name].dropna()
        values = pd.Series(cells.astype(str).unique())
        numbers = pd.to_numeric(values, errors="coerce")
        is_text = numbers.isna().any()
        min_value_count = 1 if is_text and missing_column == "label" else 2
        if (is_text or (numbers % 1 == 0).all()) and (
            min_value_count <= len(values) <= max(len(cells) / 2, 2)
        ):
            raise DatasetError(
                f"{path} has no column {missing_column}, but has the unrecognized column {name!r}, "
                f"with values such as {values[0][:40]!r}. Rename it to {missing_column}, or "
                "remove it."
            )
