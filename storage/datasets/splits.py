"""The data set types, and the file parsers that the data set readers share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from typing import Any

from numpy.typing import NDArray

from ojla import Tube
from tubeflow.errors import DatasetError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.video import Source

#: One person's joints by name, as `x + yj` in 0-based pixels. Unannotated joints are omitted.
Skeleton = dict[str, complex]


@dataclass(frozen=True)
class Example:
    """A video and its ground truth.

    Attributes:
        label: Index of the video-level class in `Dataset.labels`, or -1 if it has none.
        annotation_path: The video's annotation file, if the data set has one per video.
        read_skeletons: Returns each frame's skeletons. None without keypoint annotations.
        annotated_frames: If set, the other frames are neither positive nor negative examples.
    """

    source: Source
    label: int
    read_tubes: Callable[[], list[Tube]] = field(repr=False, compare=False)
    annotation_path: Location | None = None
    read_skeletons: Callable[[], list[list[Skeleton]]] | None = field(
        default=None, repr=False, compare=False
    )
    annotated_frames: range | None = None

    @cached_property
    def tubes(self) -> list[Tube]:
        """The ground-truth tubes, read on first access."""
        return self.read_tubes()

    def is_annotated(self, frame_index: int) -> bool:
        """Return whether the absence of a tube on this frame means that there is no action."""
        return self.annotated_frames is None or frame_index in self.annotated_frames

    @property
    def has_annotations(self) -> bool:
        """False if `annotation_path` is set and does not exist."""
        return not self.annotation_path or self.annotation_path.exists()

    @property
    def is_available(self) -> bool:
        """Whether both the video and its annotations exist on disk."""
        return self.source.path.exists() and self.has_annotations


@dataclass(frozen=True)
class KeyFrameFiles:
    """The ground truth of a data set that has boxes on key frames only, in AVA's formats.

    Attributes:
        boxes_path: The CSV file of boxes.
        exclusions_path: The CSV file of key frames that are not evaluated, if there is one.
        class_ids: The files' ID of each of `Dataset.labels`.
    """

    boxes_path: Location
    exclusions_path: Location | None
    class_ids: tuple[int, ...]


@dataclass(frozen=True)
class Dataset:
    """One split of a data set, including missing videos: see `Example.is_available`.

    Attributes:
        test: The same list object as `train` if the annotations define no split.
        has_boxes: False if the data set has video-level classes only.
        key_frame_files: Set if the data set has boxes on key frames instead of tubes.
        reserved: The official test videos, if `test` is a validation fold.
        unlisted_test_count: The number of test videos that `test` lacks, if no file lists them.
    """

    name: str
    labels: tuple[str, ...]
    train: list[Example]
    test: list[Example]
    has_boxes: bool = True
    key_frame_files: KeyFrameFiles | None = None
    reserved: list[Example] = field(default_factory=list)
    unlisted_test_count: int = 0

    @property
    def held_out_examples(self) -> list[Example]:
        """The examples that must not be trained on. Empty if the annotations define no split."""
        return [] if self.test is self.train else [*self.test, *self.reserved]


def read_hmdb_split(directory: Location, action: str, split: int) -> Iterator[tuple[str, str]]:
    """Yield (file name, "train" or "test") for the videos in one class's HMDB split file."""
    path = directory / f"{action}_test_split{split}.txt"
    for line in read_lines(path):
        if line[-1] not in "012":
            raise DatasetError(
                f"{path}: line {line!r} must end in 1 (train), 2 (test) or 0 (unused)."
            )
        if line[-1] != "0":
            yield line[:-1].strip(), "train" if line[-1] == "1" else "test"


def find_directory(root: Location, *candidates: str, pattern: str = "*") -> Location:
    """Return the first candidate under `root` with an entry matching `pattern`, else the first."""
    directories = [root / name for name in candidates]
    return next((path for path in directories if any(path.glob(pattern))), directories[0])


def validate_file_exists(path: Location) -> None:
    """Raise DatasetError unless `path` is a file."""
    if not path.is_file():
        raise DatasetError(f"{path} is missing. Check the data directory and the split.")


def read_lines(path: Location) -> list[str]:
    """Return the stripped, non-empty lines of a UTF-8 file, or raise DatasetError."""
    validate_file_exists(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DatasetError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [line.strip() for line in text.splitlines() if line.strip()]


def read_matlab_variable(path: Location, variable: str, **loadmat_options: Any) -> NDArray:
    """Return one variable of a .mat file, or raise DatasetError."""
    from scipy.io import loadmat  # Slow to import, and most commands read no data set.

    validate_file_exists(path)
    file = BytesIO(path.read_bytes())
    try:
        return loadmat(file, variable_names=[variable], **loadmat_options)[variable]
    except Exception as error:  # SciPy raises many exception types for a corrupt file.
        raise DatasetError(
            f"{path} has no readable variable {variable!r}. Download it again."
        ) from error
