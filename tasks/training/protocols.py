"""The interfaces between the training flows and the trainers. This module does not import torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tubeflow.storage.datasets.splits import Example
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.config.settings import Settings

if TYPE_CHECKING:
    import torch

    from tubeflow.networks.training.training_loop import StepCallback
    from tubeflow.tasks.preprocessing.frame_stacks import FrameStack


@dataclass(frozen=True)
class TrainedModel:
    """A trainer's result, for `save_trained_model`.

    Attributes:
        labels: The data set's labels that the model predicts.
        card_settings: The KEY=VALUE settings that runs with this model start from.
        trained_on: The fingerprint of every video that any weights were fitted to, by name.
        losses: The loss of every step, by network name.
    """

    labels: tuple[str, ...]
    heads: "torch.nn.Module"
    segmenter_path: Path
    card_settings: tuple[str, ...]
    trained_on: Mapping[str, str]
    losses: dict[str, list[float]]


@dataclass(frozen=True)
class TrainedFastNet:
    """Fast-Net's weights and training videos. `losses` is empty if it is another model's."""

    weights_path: Path
    trained_on: dict[str, str]
    losses: dict[str, list[float]] = field(default_factory=dict)


class TrainingStages(Protocol):
    """The stages that a trainer runs on the cluster. Results are by video name, without failures.

    A stage raises `DatasetError` if all training videos fail, and `DiskFullError` if its cache
    would not fit. With `is_test` it processes the test videos instead of the training videos.
    """

    @property
    def store_directory(self) -> Path:
        """The store that contains the caches and checkpoints."""

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each remaining training video, by name."""

    def cache_key_frames(self) -> dict[str, Path]:
        """Cache the single-shot detector's inputs. Later stages skip the videos that fail."""

    def cache_person_clips(self, run_config: RunConfig, is_test: bool = False) -> dict[str, Path]:
        """Cache the labelled clips of the people whom the model of `run_config` detects."""

    def prepare_fastnet(self, settings: Settings) -> TrainedFastNet:
        """Train Fast-Net, or reuse that of `settings.parts.model`."""

    def cache_frame_stacks(
        self, settings: Settings, fastnet: TrainedFastNet, is_test: bool = False
    ) -> dict[str, "FrameStack"]:
        """Cache the three cues of every frame."""

    def release_workers(self, video_count: int) -> None:
        """Close the cluster to free its memory and GPUs, and report `video_count` as computed."""

    def show_progress(self, title: str) -> AbstractContextManager["StepCallback"]:
        """Display the progress of one training loop."""


class Trainer[CachedVideo, Classifier](Protocol):
    """Trains the models of one architecture.

    `CachedVideo` is one video's cached classifier input, and `Classifier` the network it feeds.
    """

    #: Whether an ablation detects people with the run's model, which must not overlap the test set.
    uses_base_model: bool

    def train_model(
        self, run_config: RunConfig, labels: Sequence[str], stages: TrainingStages
    ) -> TrainedModel:
        """Train every network of a model. Each resumes from its checkpoint in the store."""

    def cache_ablation_inputs(
        self, run_config: RunConfig, stages: TrainingStages
    ) -> tuple[dict[str, CachedVideo], dict[str, CachedVideo]]:
        """Cache the training videos and the test videos for `run_config.settings`."""

    def fit_classifier(
        self,
        videos: Sequence[CachedVideo],
        labels: Sequence[str],
        settings: Settings,
        backbone_paths: Mapping[str, Path],
        store_directory: Path,
        device: "torch.device",
        on_step: "StepCallback",
    ) -> tuple[tuple[str, ...], Classifier]:
        """Train only the classifier, in this process; return its labels and the network."""

    def prepare_prediction(
        self,
        components: Any,
        example: Example,
        fingerprint: str,
        settings: Settings,
        store_directory: Path,
        report_progress: Callable[[int], None],
    ) -> tuple[Classifier, CachedVideo]:
        """Return the classifier of this architecture's `components`, and a test video's input."""
