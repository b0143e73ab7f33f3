"""The parser of MOTChallenge's text files: detections, tracks and ground truth."""

import configparser
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ojla.validation import MAX_SCORE
from tubeflow.errors import DatasetError
from tubeflow.storage.formats.headerless_text import (
    FileContent,
    convert_to_zero_based,
    parse_headerless_files,
)
from tubeflow.storage.formats.row_validation import ParsedTable

logger = logging.getLogger(__name__)

MOT_COLUMNS = ("frame", "id", "x", "y", "w", "h", "score")
#: The classes of ground truth that are people: pedestrian, person on a vehicle, static person.
_PERSON_CLASSES = (1, 2, 7)


def parse_mot(path: Path, files: Sequence[FileContent]) -> ParsedTable:
    """Parse rows of `frame, id, x, y, w, h, score, ...`, with 1-based frames and pixels.

    Args:
        path: The file, directory or archive that contains `files`.
        files: One file per video.

    Raises:
        DatasetError: A row or a `seqinfo.ini` is malformed.
    """
    rows, file_indices = parse_headerless_files(
        path, files, (*MOT_COLUMNS, "class", "visibility", "world_z"),
        min_field_count=len(MOT_COLUMNS), allow_extra_fields=True,
    )  # fmt: skip
    frames, actor_ids, x, y, width, height, scores = rows.parse_numbers(*MOT_COLUMNS).T
    scores, is_person = scores.copy(), np.ones(len(frames), bool)
    video_names, frame_rates = [], {}
    for file_index, (file, _) in enumerate(files):
        file_rows = slice(*np.searchsorted(file_indices, [file_index, file_index + 1]))
        if (classes := _parse_ground_truth_classes(rows.table[file_rows])) is not None:
            scores[file_rows], is_person[file_rows] = 1, np.isin(classes, _PERSON_CLASSES)
        scores[file_rows] = _rescale_scores(file, scores[file_rows])
        has_sequence_directory = file.match("det/det.txt") or file.match("gt/gt.txt")
        directory = file.resolve().parent.parent
        video_names.append(directory.name if has_sequence_directory else file.stem)
        if has_sequence_directory and (fps := _read_frame_rate(directory / "seqinfo.ini")):
            frame_rates[directory.name] = fps
    table = pd.DataFrame({
        "video": pd.array(video_names, "string").take(file_indices),
        "frame": convert_to_zero_based(rows, frames), "actor_id": actor_ids,
        "x1": x - 1, "y1": y - 1, "x2": x - 1 + width, "y2": y - 1 + height, "score": scores,
    })  # fmt: skip
    return replace(
        rows, table=table[is_person], frame_rates=frame_rates, has_video_names=len(files) > 1
    )


def _parse_ground_truth_classes(table: pd.DataFrame) -> NDArray | None:
    """Return the classes of a gt.txt, whose rows end in a 0 or 1 flag, a class and a visibility."""
    if table["visibility"].isna().any() or table["world_z"].notna().any():
        return None
    flags, classes, visibility = (
        pd.to_numeric(table[name], errors="coerce") for name in ("score", "class", "visibility")
    )
    is_ground_truth = flags.isin([0, 1]) & classes.isin(range(1, 14)) & visibility.between(0, 1)
    return classes.to_numpy(int) if is_ground_truth.all() else None


def _rescale_scores(file: Path, scores: NDArray) -> NDArray:
    """Map confidences, which MOTChallenge does not bound, to [0, 1] in the same order."""
    if (scores == -1).all():  # The format's placeholder for a missing value.
        return np.ones_like(scores)
    if scores.min() < 0:
        method, rescaled = "the logistic function", np.exp(-np.logaddexp(0, -scores))
    elif scores.max() > MAX_SCORE:
        method, rescaled = "division by the maximum", scores / scores.max()
    else:
        return scores
    logger.info(
        "%s: scores from %g to %g were rescaled to [0, 1] by %s.",
        file, scores.min(), scores.max(), method,
    )  # fmt: skip
    return rescaled


def _read_frame_rate(path: Path) -> float | None:
    """Return None if the file or its key does not exist."""
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read(path, encoding="utf-8-sig")
        return parser.getfloat("Sequence", "frameRate", fallback=None)
    except (configparser.Error, ValueError) as error:
        raise DatasetError(f"{path} has no numeric frameRate in [Sequence]: {error}") from error
