"""The reader of the ground-truth pickle of ACT, MOC and MultiSports. It executes no code."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.formats.annotations import VideoAnnotation, interpolate_tube

#: UCF101's annotations count the frames that fill the gaps in its videos' timestamps.
_UCF101_NAME_PATTERN = re.compile(r"\w+/v_\w+_g\d\d_c\d\d")


def read_act_pickle(path: Path, split: int) -> tuple[list[VideoAnnotation], list[VideoAnnotation]]:
    """Return the training and test annotations of the 1-based `split`.

    Raises:
        DatasetError: The file is malformed, lacks `split`, or references a disallowed global.
    """
    try:
        with path.open("rb") as file:
            ground_truth = _RestrictedUnpickler(file, encoding="latin1").load()
        labels = [str(label) for label in ground_truth["labels"]]
        subsets = [ground_truth.get(f"{subset}_videos") or [] for subset in ("train", "test")]
        if not 1 <= split <= max(map(len, subsets)):
            raise DatasetError(f"it has no split {split}")
        train, test = (
            [_parse_video(ground_truth, name, labels) for name in splits[split - 1]]
            if splits
            else []
            for splits in subsets
        )
    except Exception as error:  # A corrupt pickle can raise any exception type.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DatasetError(f"{path} cannot be read as ACT's ground truth: {cause}.") from error
    return train, test


def _parse_video(ground_truth: dict[str, Any], name: str, labels: list[str]) -> VideoAnnotation:
    """Convert rows of frame, x1, y1, x2, y2, with 1-based frames and inclusive corners."""
    tubes: list[Tube] = []
    for label, arrays in ground_truth["gttubes"].get(name, {}).items():
        if not 0 <= label < len(labels):
            raise DatasetError(f"{name} has label index {label}, outside 0 to {len(labels) - 1}")
        for array in arrays:
            rows = np.asarray(getattr(array, "values", array), float)[:, :5]
            boxes = rows[:, 1:] + (0, 0, 1, 1)
            try:
                tubes.append(interpolate_tube(int(label), rows[:, 0] - 1, boxes, len(tubes)))
            except DatasetError as error:
                raise DatasetError(f"in {name}, 0-based {error}") from error
    height, width = ground_truth.get("resolution", {}).get(name, (0, 0))
    size = (int(width), int(height)) if width else None
    frame_count = int(ground_truth.get("nframes", {}).get(name, 0)) or None
    if frame_count and _UCF101_NAME_PATTERN.fullmatch(name):
        return VideoAnnotation((name,), labels, tubes, size, frame_count, numbering="timestamps")
    return VideoAnnotation((name,), labels, tubes, size, frame_count)


class _NumericDtype:
    """Replaces numpy.dtype during unpickling, and accepts only integer and float types."""

    def __init__(self, type_code: str, *_: object) -> None:
        if not re.fullmatch("[fiu][1248]", type_code):
            raise pickle.UnpicklingError(f"it contains the non-numeric dtype {type_code!r}")
        self.dtype = np.dtype(type_code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])

    def decode_array(self, data: bytes | str, shape: tuple[int, ...], order: Any = "C") -> NDArray:
        buffer = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(buffer, self.dtype).reshape(shape, order=order)


class _NumericArray:
    """Replaces numpy.ndarray during unpickling, so that bytes are only decoded as numbers."""

    def __init__(self, *_: object) -> None:
        self.values: NDArray = np.empty((0, 5))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran_order, data = state
        self.values = dtype.decode_array(data, shape, "F" if is_fortran_order else "C")


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed_globals = {
            "numpy.dtype": _NumericDtype,
            "numpy.ndarray": _NumericArray,
            "numpy._reconstruct": _NumericArray,
            "numpy._frombuffer": lambda data, dtype, shape, order: dtype.decode_array(
                data, shape, order
            ),
            "numpy.scalar": lambda dtype, data: dtype.decode_array(data, ()).item(),
            "_codecs.encode": lambda text, _: text.encode("latin1"),
            "collections.OrderedDict": dict,
            "collections.defaultdict": lambda *_: {},
            **dict.fromkeys(("builtins.list", "__builtin__.list"), list),
            **dict.fromkeys(("builtins.dict", "__builtin__.dict"), dict),
        }
        if constructor := allowed_globals.get(f"{module.partition('.')[0]}.{name}"):
            return constructor
        raise pickle.UnpicklingError(f"it would execute {module}.{name}, and only data is allowed")
