"""The model architectures by `network.net`. Importing this module does not load torch.

Code outside `networks` tests `Architecture.capabilities` instead of the option's value.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tubeflow.networks.backbones.weight_files import DEFAULT_BACKBONES, VGG16_WEIGHTS
from tubeflow.networks.classification.embedding_layout import HORIZONTAL_VELOCITY_COUNT
from tubeflow.networks.loading.model_card import ModelCard
from tubeflow.networks.options import NetworkOptions

if TYPE_CHECKING:
    import torch

    from tubeflow.networks.loading.components import PipelineComponents

Capability = Literal[
    "text_labels",  # Scores labels that it was not trained on.
    "training",  # `train` and `ablate` can fit it.
    "calibrated_scores",  # Its scores are probabilities, and its default tubes are few.
    "temporal_detection",  # Scores whole frames, for `--task temporal`.
    "training_without_boxes",  # Trains and classifies with video-level labels alone.
    "crop_averaging",  # Uses `testing.crops`.
    "segmenter_training",  # Has a Fast-Net of its own, trained with the `parts.*` settings.
    "distributed_training",  # Uses `training.processes`.
    "pretrained_streams",  # Uses `training.start_from`.
    "configurable_streams",  # Uses every `network.*` setting.
]


@dataclass(frozen=True)
class Architecture:
    """A family of models that share a loader, a trainer and a kind of window."""

    name: Literal["person_clip", "descriptor", "full_frame"]
    capabilities: frozenset[Capability]
    #: The function behind `load_components`, as "module:name", so that torch loads on first use.
    loader: str
    #: The pretrained files that inference needs.
    backbones: tuple[str, ...] = ()
    #: The pretrained file that initialises full-width streams in training.
    initial_weights: str | None = None
    #: The number of leading features whose sign changes when the video is mirrored.
    mirrored_feature_count: int = 0

    def load_components(
        self, card: ModelCard, device: "torch.device", backbone_paths: Mapping[str, Path]
    ) -> "PipelineComponents":
        """Load a model's networks onto `device`, given the path of each of `backbones`.

        Raises:
            ModelError: A weight file does not match the card.
        """
        load_base = pkgutil.resolve_name(self.loader)
        if not card.added_labels:
            return load_base(card, device, backbone_paths)
        from tubeflow.networks.loading.finetuned_model import add_few_shot_head  # Imports SciPy.

        base_card = card.model_copy(update={"labels": card.base_labels, "added_labels": ()})
        base = load_base(base_card, device, backbone_paths)
        return add_few_shot_head(base, card, self.mirrored_feature_count)


_PERSON_CLIP = Architecture(
    name="person_clip",
    capabilities=frozenset(["text_labels", "training"]),
    loader="tubeflow.networks.loading.person_clip_model:load_components",
    backbones=DEFAULT_BACKBONES,
)
_DESCRIPTOR = Architecture(
    name="descriptor",
    capabilities=frozenset(["text_labels", "calibrated_scores"]),
    loader="tubeflow.networks.loading.descriptor_model:load_components",
    backbones=DEFAULT_BACKBONES,
    mirrored_feature_count=HORIZONTAL_VELOCITY_COUNT,
)
_FULL_FRAME = Architecture(
    name="full_frame",
    capabilities=frozenset([
        "temporal_detection", "training_without_boxes", "crop_averaging", "segmenter_training",
        "distributed_training", "pretrained_streams", "configurable_streams", "training",
    ]),
    loader="tubeflow.networks.loading.full_frame_model:load_components",
)  # fmt: skip

ARCHITECTURES: Mapping[str, Architecture] = {
    "light": _PERSON_CLIP,
    "descriptors": _DESCRIPTOR,
    "c3d": _FULL_FRAME,
    "c3d-small": _FULL_FRAME,
    "tsn": replace(_FULL_FRAME, initial_weights=VGG16_WEIGHTS),
}


def get_architecture(options: NetworkOptions) -> Architecture:
    """Return the architecture of a card's or a training's network options."""
    return ARCHITECTURES[options.net]
