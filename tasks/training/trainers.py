"""The trainer of each architecture, and the model directory that training writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.networks.loading.model_card import ModelCard
from tubeflow.networks.loading.model_loader import save_model
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.reporting.loss_curves import write_loss_curves
from tubeflow.tasks.training.full_frame_trainer import FullFrameTrainer
from tubeflow.tasks.training.person_clip_trainer import PersonClipTrainer
from tubeflow.tasks.training.protocols import TrainedModel, Trainer

#: By `Architecture.name`.
TRAINERS: Mapping[str, Trainer[Any, Any]] = {
    "person_clip": PersonClipTrainer(),
    "full_frame": FullFrameTrainer(),
}


def get_trainer(settings: Settings) -> Trainer[Any, Any]:
    """Return the trainer of the architecture that `settings.network` selects."""
    return TRAINERS[get_architecture(settings.network).name]


def save_trained_model(
    model: TrainedModel, settings: Settings, metadata: Mapping[str, Any], output_directory: Path
) -> None:
    """Write the card, the weights and the loss curves.

    Args:
        metadata: Entries for the card's `training` field, in addition to the schedule.
    """
    card = ModelCard(
        directory=output_directory,
        name=output_directory.name,
        labels=model.labels,
        network=settings.network,
        settings=model.card_settings,
        training={**metadata, **settings.training.model_dump(mode="json", exclude_none=True)},
        trained_on=dict(sorted(model.trained_on.items())),
    )
    save_model(card, model.segmenter_path, model.heads.cpu())
    write_loss_curves(model.losses, output_directory)
