"""The videos and table rows of an ablation, validated before any work."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.networks.loading.model_card import list_shipped_models
from tubeflow.storage.datasets.splits import Example
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.tasks.config.presets import apply_preset
from tubeflow.tasks.config.run_config import BASE_MODEL, RunConfig
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.evaluation.ablation_grid import plan_tables
from tubeflow.tasks.evaluation.benchmark import Benchmark
from tubeflow.tasks.evaluation.training_split import select_training_examples


@dataclass(frozen=True)
class AblationPlan:
    """The inputs of an ablation.

    Attributes:
        tables: Each row's settings, by table name and row name.
        run_config: Names the model that detects people, unless the rows train a segmenter.
    """

    benchmark: Benchmark
    training_examples: list[Example]
    tables: dict[str, dict[str, Settings]]
    run_config: RunConfig

    @classmethod
    def build_plan(
        cls, dataset_name: str, data_directory: Path, split: int, preset: str,
        table_names: list[str], grid: list[str], model: str | None, available_only: bool,
        setting_overrides: list[str], validation_fold: int | None = None, test: bool = False,
    ) -> Self:  # fmt: skip
        """Validate the arguments of `tubeflow.flows.ablate`, which documents them.

        Raises:
            ConfigurationError: The preset, the model, a table or a setting is invalid.
            DatasetError: The data set has no held-out videos, or required videos are missing.
        """
        if test and validation_fold is not None:
            raise ConfigurationError("Specify only one of --test and --validation-fold.")
        if not test and validation_fold is None:
            validation_fold = 1
        benchmark = Benchmark.load_test_split(
            dataset_name, data_directory, split, "ojla", available_only,
            requires_video_files=True, validation_fold=validation_fold,
        )  # fmt: skip
        dataset = benchmark.dataset
        if not dataset.held_out_examples:
            raise DatasetError(
                f"{dataset_name} has no split into training and test videos, which --test "
                "requires. Omit it, to score a validation fold."
            )
        training_examples = select_training_examples(dataset, available_only)

        setting_overrides = apply_preset(preset, dataset, setting_overrides)
        run_config = RunConfig.load_for_training(setting_overrides)
        architecture = get_architecture(run_config.settings.network)
        if "segmenter_training" not in architecture.capabilities:
            model = model or (dataset_name if dataset_name in list_shipped_models() else BASE_MODEL)
            run_config = RunConfig.load_for_model(model, setting_overrides)
            if get_architecture(run_config.card.network).name != architecture.name:
                raise ConfigurationError(
                    f"--model {model} was not trained with --preset {preset}. Use one that was."
                )
            if test:  # A shipped detector was trained on every validation fold.
                benchmark.validate_no_training_overlap(run_config.card)
            setting_overrides = [*run_config.card.settings, *setting_overrides]
        tables = plan_tables(table_names, grid, setting_overrides)
        return cls(benchmark, training_examples, tables, run_config)

    @property
    def points(self) -> list[Settings]:
        """The distinct settings of all rows."""
        return list(
            dict.fromkeys(point for rows in self.tables.values() for point in rows.values())
        )

    @property
    def is_subset(self) -> bool:
        """Whether any training or test video is missing."""
        training_count = len(self.benchmark.dataset.train)
        return self.benchmark.missing_count > 0 or len(self.training_examples) < training_count

    @property
    def backbones(self) -> tuple[str, ...]:
        """The pretrained weight files that training the rows requires."""
        names: list[str] = []
        for point in self.points:
            architecture = get_architecture(point.network)
            names += architecture.backbones
            if architecture.initial_weights and point.network.width == 1:
                names.append(architecture.initial_weights)
        return tuple(dict.fromkeys(names))

    def count_detector_overlap(self, records: Iterable[VideoRecord]) -> int:
        """Return how many of `records` the model that detects people was trained on."""
        if "segmenter_training" in get_architecture(self.run_config.settings.network).capabilities:
            return 0
        fingerprints = set(self.run_config.card.trained_on.values())
        return sum(record.fingerprint in fingerprints for record in records)

    def get_row_name(self, point: Settings) -> str:
        """Return "TABLE: ROW" for the first row whose settings equal `point`."""
        return next(
            f"{table_name}: {row_name}"
            for table_name, rows in self.tables.items()
            for row_name, settings in rows.items()
            if settings == point
        )
