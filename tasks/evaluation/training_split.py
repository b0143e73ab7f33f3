"""Validates the input and output of a training run before any work."""

import os
from pathlib import Path

from tubeflow.errors import ConfigurationError
from tubeflow.networks.loading.model_card import CARD_FILE
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.tasks.evaluation.benchmark import validate_examples_available


def load_training_split(
    dataset_name: str, data_directory: Path, split: int, available_only: bool,
    output_directory: Path, replace: bool, validation_fold: int | None = None,
) -> tuple[Dataset, list[Example]]:  # fmt: skip
    """Return a data set and its available training examples, without those of `validation_fold`.

    Raises:
        ConfigurationError: `output_directory` is not writable, or has a model without `replace`.
        DatasetError: The data set is unreadable, or videos are missing without `available_only`.
    """
    output_directory = output_directory.expanduser().resolve()
    if (output_directory / CARD_FILE).exists() and not replace:
        raise ConfigurationError(
            f"{output_directory} already contains a model. Specify another --out, or add --replace."
        )
    ancestor = next(path for path in (output_directory, *output_directory.parents) if path.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise ConfigurationError(f"{ancestor} is not a writable directory. Specify another --out.")
    dataset = load_dataset(dataset_name, data_directory, split, validation_fold)
    return dataset, select_training_examples(dataset, available_only)


def select_training_examples(dataset: Dataset, available_only: bool) -> list[Example]:
    """Return the available training examples; see `validate_examples_available` for errors."""
    if dataset.key_frame_files:
        raise ConfigurationError(f"{dataset.name} has no tubes, so it supports only `evaluate`.")
    examples = [example for example in dataset.train if example.is_available]
    validate_examples_available(dataset.train, examples, "training", available_only)
    return examples
