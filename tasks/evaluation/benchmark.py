"""The test split to evaluate, and the validation of an evaluation's arguments."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ojla
from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.networks.loading.model_card import ModelCard
from tubeflow.storage.datasets.registry import DATASET_READERS, load_dataset
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.storage.filesystem import Location
from tubeflow.storage.formats.annotations import clip_tube
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.tasks.summary import format_count

TASKS = ("detection", "classification", "temporal")
#: By protocol, the classes that its authors' evaluator leaves out of every mean.
EXCLUDED_LABELS = {
    "multisports": {
        "aerobic kick jump", "aerobic off axis jump", "aerobic butterfly jump",
        "aerobic balance turn", "basketball save", "basketball jump ball",
    },
}  # fmt: skip


@dataclass(frozen=True)
class Benchmark:
    """A data set's split and a protocol. `examples` is the evaluated part of `dataset.test`."""

    dataset: Dataset
    examples: list[Example]
    split: int
    protocol: str
    #: If set, `dataset.test` is this fold of the training videos.
    validation_fold: int | None = None

    @classmethod
    def load_test_split(
        cls, dataset_name: str, data_directory: Location, split: int, protocol: str,
        available_only: bool, requires_video_files: bool, validation_fold: int | None = None,
    ) -> Self:  # fmt: skip
        """Load a data set and select its test examples.

        Args:
            protocol: A key of `ojla.PROTOCOLS`.
            available_only: Whether to evaluate the subset on disk if videos are missing.
            requires_video_files: False if annotations suffice, as for imported results.
            validation_fold: The fold of the training videos to use instead of the test videos.

        Raises:
            ConfigurationError: `protocol` is unknown.
            DatasetError: The data set is unreadable, or required files are missing.
        """
        if protocol not in ojla.PROTOCOLS:
            raise ConfigurationError(
                f"Unknown --protocol {protocol!r}. Choose from {', '.join(ojla.PROTOCOLS)}."
            )
        dataset = load_dataset(dataset_name, data_directory, split, validation_fold)
        if dataset.key_frame_files and protocol != "ojla":
            raise ConfigurationError(f"{dataset.name} has its own protocol. Omit --protocol.")
        examples = [example for example in dataset.test if example.is_available]
        if not requires_video_files and not (available_only and examples):
            examples = [example for example in dataset.test if example.has_annotations]
        subset_name = "validation" if validation_fold else "test"
        validate_examples_available(dataset.test, examples, subset_name, available_only)
        return cls(dataset, examples, split, protocol, validation_fold)

    @property
    def missing_count(self) -> int:
        """The number of test videos that are not evaluated."""
        return len(self.dataset.test) + self.dataset.unlisted_test_count - len(self.examples)

    def resolve_task(
        self, task: str | None, requires_video_files: bool, text_only: bool, all_splits: bool
    ) -> str:
        """Return `task`, which defaults to detection, or to classification without boxes.

        Raises:
            ConfigurationError: `task` is unknown, or conflicts with the data set or an option.
        """
        task = task or ("detection" if self.dataset.has_boxes else "classification")
        if task not in TASKS:
            raise ConfigurationError(f"Unknown --task {task!r}. Choose from {', '.join(TASKS)}.")
        if task != "detection" and self.dataset.key_frame_files:
            raise ConfigurationError(f"{self.dataset.name} supports only --task detection.")
        if task != "classification" and not self.dataset.has_boxes:
            raise ConfigurationError(
                f"--task {task} requires tubes, and {self.dataset.name} has none. "
                "Use --task classification."
            )
        if task != "detection" and (text_only or not requires_video_files):
            raise ConfigurationError(
                f"--text-only, --tubes and --detections require --task detection, not {task}."
            )
        if task == "detection" and all_splits:
            raise ConfigurationError(
                "--all-splits does not support --task detection. "
                "Run each --split with a separate --store."
            )
        return task

    def validate_no_training_overlap(
        self, card: ModelCard, records: Iterable[VideoRecord] = ()
    ) -> None:
        """Check the test videos against the model's training videos.

        Args:
            records: Test videos to compare by fingerprint. Public data sets also compare names.

        Raises:
            ConfigurationError: The model was trained on a test video.
        """
        fingerprints = set(card.trained_on.values())
        overlap = {record.video for record in records if record.fingerprint in fingerprints}
        if self.dataset.name in DATASET_READERS:  # Custom data sets can reuse names like 001.mp4.
            overlap |= {example.source.video for example in self.examples} & card.trained_on.keys()
        if overlap:
            raise ConfigurationError(
                f"The model {card.name} was trained on {len(overlap):,} of these "
                f"{format_count(len(self.examples), 'test video')}, such as {min(overlap)}.\n"
                "Evaluate it on other videos, or train a model without these."
            )

    def build_metadata(self, model_name: str, failed_count: int) -> dict[str, Any]:
        """Return the entries of metrics.json that every task has."""
        return {
            "dataset": self.dataset.name,
            "split": self.split,
            **({"validation_fold": self.validation_fold} if self.validation_fold else {}),
            "model": model_name,
            "subset": self.missing_count > 0,
            "videos": len(self.examples),
            "missing_videos": self.missing_count,
            "failed_videos": failed_count,
        }

    def read_ground_truth(self) -> dict[str, list[ojla.Tube]]:
        """Return the ground-truth tubes by video name.

        Raises:
            DatasetError: The annotations are unreadable, or no example has a tube.
        """
        ground_truth = {
            example.source.video: [tube for tube in example.tubes if self._is_scored(tube.label)]
            for example in self.examples
        }
        if not any(ground_truth.values()):
            raise DatasetError(
                f"The selected test videos of {self.dataset.name} have no ground-truth tubes. "
                "Check the annotations and --data."
            )
        return ground_truth

    def select_scored_tubes(
        self, tubes_by_video: Mapping[str, Sequence[ojla.Tube]], labels: Sequence[str]
    ) -> dict[str, list[ojla.Tube]]:
        """Restrict predictions to the evaluated videos, the annotated frames and the scored labels.

        Args:
            tubes_by_video: Predicted tubes by the data set's video names.
            labels: The names that their labels index.

        Returns:
            The tubes by video name, with labels that index the data set's.
        """
        indices = {
            label: index
            for index, label in enumerate(self.dataset.labels)
            if self._is_scored(index)
        }
        selected = {}
        for example in self.examples:
            tubes = [
                replace(tube, label=indices[labels[tube.label]])
                for tube in tubes_by_video.get(example.source.video, ())
                if labels[tube.label] in indices
            ]
            if frames := example.annotated_frames:
                tubes = [clipped for tube in tubes if (clipped := clip_tube(tube, frames))]
            selected[example.source.video] = tubes
        return selected

    def _is_scored(self, label: int) -> bool:
        return self.dataset.labels[label] not in EXCLUDED_LABELS.get(self.protocol, ())


def validate_examples_available(
    examples: Sequence[Example], available_examples: Sequence[Example], subset_name: str,
    available_only: bool,
) -> None:  # fmt: skip
    """Raise DatasetError if no example is available, or only some without `available_only`."""
    if not examples:
        raise DatasetError(f"The data set has no {subset_name} videos in this split.")
    missing_count = len(examples) - len(available_examples)
    if not missing_count or (available_examples and available_only):
        return
    available_names = {example.source.video for example in available_examples}
    missing = next(example for example in examples if example.source.video not in available_names)
    path = missing.annotation_path if missing.source.path.exists() else missing.source.path
    remedy = "add --available-only to use the others" if available_examples else "check --data"
    raise DatasetError(
        f"{missing_count:,} of the {len(examples):,} {subset_name} videos are missing, "
        f"such as {path}.\nDownload them, or {remedy}."
    )


def format_report_suffix(metadata: Mapping[str, Any]) -> str:
    """Return the end of a report directory's name, from the result of `build_metadata`."""
    fold = metadata.get("validation_fold")
    return (f"-fold{fold}" if fold else "") + "-subset" * metadata["subset"]


def validate_single_source(
    model: str | None, text_only: bool, tubes: Path | None, detections: Path | None
) -> None:
    """Raise ConfigurationError if more than one source of predictions is specified."""
    if sum(map(bool, (model or text_only, tubes, detections))) > 1:
        raise ConfigurationError(
            "Specify only one of --model (or --text-only), --tubes and --detections."
        )
