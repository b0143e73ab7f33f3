"""Looks up the reader of a data set by name."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from tubeflow.errors import DatasetError
from tubeflow.storage.datasets import ava, classification_datasets, jhmdb, liris, ucf101
from tubeflow.storage.datasets.custom_dataset import read_custom_dataset
from tubeflow.storage.datasets.splits import Dataset
from tubeflow.storage.datasets.validation_split import hold_out_validation
from tubeflow.storage.filesystem import Location, require_local_path, resolve_location

#: The public data sets. A reader takes the root directory and the 1-based split number.
DATASET_READERS: Mapping[str, Callable[[Location, int], Dataset]] = {
    "jhmdb": jhmdb.read_jhmdb,
    "ucf101": ucf101.read_ucf101,
    "ucf101-classes": classification_datasets.read_ucf101_classes,
    "hmdb51": classification_datasets.read_hmdb51,
    "ntu": classification_datasets.read_ntu,
    "liris": liris.read_liris,
    "ava": ava.read_ava,
}


def load_dataset(
    name: str | Path, root: Location | str, split: int = 1, validation_fold: int | None = None
) -> Dataset:
    """Read one split of a public or custom data set.

    Args:
        name: A key of `DATASET_READERS`, or the path of an annotation file or directory.
        root: The public data set's directory as downloaded, or that of the annotated videos.
        split: 1-based split number.
        validation_fold: If set, this fold of the training videos replaces the test videos.

    Raises:
        DatasetError: `name`, `root` or `split` does not exist, or the annotations are malformed.
    """
    dataset = _read_dataset(name, root, split)
    return dataset if validation_fold is None else hold_out_validation(dataset, validation_fold)


def _read_dataset(name: str | Path, root: Location | str, split: int) -> Dataset:
    root = resolve_location(root)
    if not root.is_dir():
        raise DatasetError(f"The data directory {root} does not exist. Check --data.")
    if isinstance(name, str) and name in DATASET_READERS:
        return DATASET_READERS[name](root, split)
    annotation_path = require_local_path(name, "DATASET").expanduser()
    if not name or not annotation_path.exists():
        raise DatasetError(
            f"There is no data set {str(name)!r}. "
            f"Specify {', '.join(DATASET_READERS)} or an annotation file."
        )
    dataset = read_custom_dataset(annotation_path.resolve(), root, split)
    # A public data set's name would select its shipped model.
    is_reserved = dataset.name in DATASET_READERS
    return replace(dataset, name=f"own-{dataset.name}") if is_reserved else dataset
