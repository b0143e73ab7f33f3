"""The reader of a user's annotations: CVAT exports, tube tables and ACT pickles."""

from collections.abc import Iterator
from pathlib import Path

from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.splits import Dataset
from tubeflow.storage.datasets.video_matching import VideoIndex, build_examples
from tubeflow.storage.filesystem import Location
from tubeflow.storage.formats.act_pickle import read_act_pickle
from tubeflow.storage.formats.annotations import VideoAnnotation
from tubeflow.storage.formats.cvat import read_cvat

_CVAT_SUFFIXES = (".xml", ".zip")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_PICKLE_SUFFIXES = (".pkl", ".pickle")


def read_custom_dataset(annotation_path: Path, root: Location, split: int) -> Dataset:
    """Read an annotation file or directory, and match it to the videos under `root`.

    Only a pickle defines splits. For other formats, `Dataset.test` is `Dataset.train`.

    Raises:
        DatasetError: The annotations are malformed, have no tube, or name a video ambiguously.
    """
    train, test = _read_splits(annotation_path, split)
    annotations = (*train, *test)
    if not any(annotation.tubes for annotation in annotations):
        raise DatasetError(f"{annotation_path} contains no tube. Annotate at least one action.")
    names = dict.fromkeys(label for annotation in annotations for label in annotation.labels)
    labels = tuple(sorted(names) if train is test else names)
    video_index = VideoIndex(root)
    train_examples = build_examples(train, labels, video_index, annotation_path)
    test_examples = (
        train_examples
        if train is test
        else build_examples(test, labels, video_index, annotation_path)
    )
    return Dataset(annotation_path.name, labels, train_examples, test_examples)


def _read_splits(path: Path, split: int) -> tuple[list[VideoAnnotation], list[VideoAnnotation]]:
    """Return the training and test annotations: the same list if the format has no splits."""
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        return read_act_pickle(path, split)
    if split != 1:
        raise DatasetError(
            f"--split {split} is invalid: {path.name} has no splits. "
            "Annotate the test videos in a separate file."
        )
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    base_directory = path if path.is_dir() else path.parent
    annotations = [annotation for file in files for annotation in _read_file(file, base_directory)]
    if not annotations:
        suffixes = ", ".join(_CVAT_SUFFIXES + _TABLE_SUFFIXES + _PICKLE_SUFFIXES[:1])
        raise DatasetError(f"{path} contains no annotations. Supported suffixes: {suffixes}.")
    return annotations, annotations


def _read_file(path: Path, base_directory: Path) -> Iterator[VideoAnnotation]:
    if path.suffix.lower() in _CVAT_SUFFIXES:
        yield from read_cvat(path, path.relative_to(base_directory).with_suffix("").as_posix())
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        from tubeflow.storage.foreign import read_tube_table  # Imports pandas, which is slow.

        labels, tubes_by_video = read_tube_table(path)
        for video_name, tubes in tubes_by_video.items():
            yield VideoAnnotation((video_name,), labels, tubes)
