"""Loading and saving a model directory."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import torch
from torch import nn

from tubeflow.errors import ModelError
from tubeflow.networks.backbones.weight_files import fetch_backbone_files
from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.loading.model_card import (
    CARD_FILE,
    SCORER_FILE,
    SEGMENTER_FILE,
    ModelCard,
    read_card,
)
from tubeflow.networks.loading.weights import save_weights


def get_default_device() -> str:
    """Return "cuda" if a GPU is available, else "cpu"."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def load_model(
    model: str | Path,
    device: str | None = None,
    backbones: Mapping[str, Path] | None = None,
    digest: str | None = None,
) -> PipelineComponents:
    """Load a model. The most recently loaded model is cached.

    Args:
        model: A shipped model's name, or a model directory.
        device: A torch device. The default is the GPU, if there is one.
        backbones: The pretrained files by name, for a process that must not download them.
        digest: The expected `ModelCard.digest`.

    Raises:
        ModelError: The model or a backbone is missing or corrupt, or `digest` differs.
    """
    return _load_cached_model(
        str(model),
        digest or read_card(model).digest,
        torch.device(device or get_default_device()),
        tuple(backbones.items()) if backbones else (),
    )


def save_model(card: ModelCard, segmenter_path: Path, heads: nn.Module) -> None:
    """Write `card.directory`. The card is written last, so a partial directory is never loaded."""
    card.directory.mkdir(parents=True, exist_ok=True)
    (card.directory / CARD_FILE).unlink(missing_ok=True)
    with suppress(shutil.SameFileError):
        shutil.copyfile(segmenter_path, card.directory / SEGMENTER_FILE)
    save_weights(heads, card.directory / SCORER_FILE)
    (card.directory / CARD_FILE).write_text(card.model_dump_json(indent=1) + "\n", "utf-8")


@lru_cache(maxsize=1)
def _load_cached_model(
    model: str, digest: str, device: torch.device, backbones: tuple[tuple[str, Path], ...]
) -> PipelineComponents:
    card = read_card(model)
    if card.digest != digest:
        raise ModelError(
            f"This worker has another version of the model {model} than the run: its digest is "
            f"{card.digest}, expected {digest}. Give every worker the same model files."
        )
    architecture = get_architecture(card.network)
    backbone_paths = dict(backbones) or fetch_backbone_files(architecture.backbones)
    return architecture.load_components(card, device, backbone_paths)
