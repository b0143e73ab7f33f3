"""Validation of the linker's input, and the error messages for invalid input."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_BOXES_PER_FRAME = 1000

MAX_SCORE = 1.001
"""Scores are probabilities; the excess over 1 tolerates rounding errors."""

_INVALID_FRAME_MESSAGE = "frame {frame:.12g} is not a whole number from 0 to 2^31"


def _find_invalid_frames(frames: NDArray) -> NDArray[np.bool_]:
    """Return a mask of the frame numbers that are negative, fractional, NaN or too large."""
    return (frames < 0) | (frames >= 2**31) | (frames != np.floor(frames))


def validate_frames(frames: NDArray) -> None:
    """Raise ValueError unless ``frames`` is a vector of integers from 0 to 2^31 - 1."""
    if frames.ndim != 1 or frames.dtype.kind not in "iuf":
        raise ValueError(f"Expected numeric frames (N,), not {frames.dtype} {frames.shape}.")
    if (is_invalid := _find_invalid_frames(frames)).any():
        row = is_invalid.argmax()
        raise ValueError(f"Row {row}: {_INVALID_FRAME_MESSAGE.format(frame=frames[row])}.")


def find_first_invalid_row(
    frames: NDArray, boxes: NDArray, scores: NDArray
) -> tuple[int, str] | None:
    """Find the first detection that the linker would reject.

    Args:
        frames: Frame numbers (N,).
        boxes: Corners (N, 4) as x1, y1, x2, y2.
        scores: Class scores (N, C).

    Returns:
        The row index and the reason, or None if all rows are valid.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = boxes[:, 2:].astype(np.float32) - boxes[:, :2].astype(np.float32)
    is_in_range = (scores >= 0) & (scores <= MAX_SCORE)
    checks = [
        (_find_invalid_frames(frames), _INVALID_FRAME_MESSAGE),
        (~np.isfinite(sizes).all(1), "box {box} has a missing, NaN or infinite corner"),
        ((sizes < 0).any(1), "box {box} is inverted: x2 and y2 must not be below x1 and y1"),
        (np.isnan(scores).any(1), "a score is missing or NaN"),
        (~is_in_range.all(1), "score {score:g} is not between 0 and 1"),
    ]
    failures = [(int(mask.argmax()), message) for mask, message in checks if mask.any()]
    if not failures:
        return None
    row, message = min(failures, key=lambda failure: failure[0])
    box = f"({', '.join(f'{coordinate:g}' for coordinate in boxes[row])})"
    score = scores[row, is_in_range[row].argmin()]
    return row, message.format(frame=frames[row], box=box, score=score)


def stack_actor_values(
    name: str, values_by_actor: Mapping[int, ArrayLike], length: int
) -> NDArray[np.float64]:
    """Convert the values of the parameter ``name`` to a finite array (actors, length)."""
    if not isinstance(values_by_actor, Mapping):
        raise ValueError(
            f"{name} must map actor IDs to arrays, not be a {type(values_by_actor).__name__}."
        )
    shape = len(values_by_actor), length
    try:
        array = np.array(list(values_by_actor.values()), np.float64)
        if array.shape == shape and np.count_nonzero(np.isfinite(array)) == array.size:
            return array
    except (TypeError, ValueError, OverflowError):
        pass  # Converting each entry separately identifies the invalid one.
    rows = [_convert_row(f"{name}[{key}]", row, length) for key, row in values_by_actor.items()]
    return np.array(rows).reshape(shape)


def _convert_row(name: str, values: ArrayLike, length: int) -> NDArray[np.float64]:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be a numeric array: {error}") from error
    if array.shape != (length,):
        raise ValueError(f"{name} must have shape ({length},), not {array.shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, not {array}.")
    return array


def stack_predictions(predictions: Mapping[int, ArrayLike]) -> NDArray[np.float64]:
    """Convert the predicted boxes to a finite array (actors, 4) with x1 <= x2 and y1 <= y2."""
    boxes = stack_actor_values("predictions", predictions, 4)
    for actor_id, (x1, y1, x2, y2) in zip(predictions, boxes.tolist(), strict=True):
        if x2 < x1 or y2 < y1:
            box = np.array([x1, y1, x2, y2])
            raise ValueError(f"predictions[{actor_id}] must have x1 <= x2 and y1 <= y2, not {box}.")
    return boxes


def describe_invalid_input(
    frames: NDArray, boxes: NDArray, scores: NDArray, no_action: ArrayLike | None
) -> str:
    """Return the error message for input that the kernel rejected."""
    if no_action is not None:
        scores = np.column_stack([scores, no_action])
    if failure := find_first_invalid_row(frames, boxes, scores):
        return "Row {}: {}.".format(*failure)
    unique_frames, box_counts = np.unique(frames, return_counts=True)
    return (
        f"Frame {unique_frames[box_counts.argmax()]} has {box_counts.max()} boxes; the maximum is "
        f"{MAX_BOXES_PER_FRAME}. Drop the lowest-scoring boxes, or apply non-maximum suppression."
    )
