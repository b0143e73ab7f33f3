"""A base model's files with a few-shot head. Importing this module does not load torch."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tubeflow.errors import ModelError
from tubeflow.networks.classification.few_shot_head import FewShotHead, FinetunedScorer
from tubeflow.networks.loading.model_card import (
    CARD_FILE,
    FEW_SHOT_FILE,
    FINETUNED_MODEL_FORMAT,
    SCORER_FILE,
    SEGMENTER_FILE,
    ModelCard,
)

if TYPE_CHECKING:
    from tubeflow.networks.loading.components import PipelineComponents


def read_few_shot_head(card: ModelCard, mirrored_feature_count: int) -> FewShotHead:
    """Read the head of `card.added_labels`.

    Raises:
        ModelError: The file is corrupt, or has another number of labels.
    """
    path = card.directory / FEW_SHOT_FILE
    with suppress(SafetensorError, KeyError):
        tensors = load_file(path)
        if len(tensors["weights"]) == len(tensors["biases"]) == len(card.added_labels):
            return FewShotHead(tensors["weights"], tensors["biases"], mirrored_feature_count)
    raise ModelError(f"{path} does not match the card. Copy or finetune the model again.")


def add_few_shot_head(
    base: "PipelineComponents", card: ModelCard, mirrored_feature_count: int
) -> "PipelineComponents":
    """Return the components of a finetuned model, given those of its base."""
    head = read_few_shot_head(card, mirrored_feature_count)
    scorer = FinetunedScorer(base.action_scorer, head, base.score_type == "exclusive")
    return replace(base, card=card, action_scorer=scorer)


def save_finetuned_model(
    source: ModelCard,
    directory: Path,
    head: FewShotHead,
    metrics: Mapping[str, Any],
    trained_on: Mapping[str, str],
) -> None:
    """Write a copy of a model with more labels. The card is written last.

    Args:
        source: The model. It may be finetuned, and may lie in `directory`.
        directory: The output directory.
        head: The new labels' scorers. They replace added labels of the same names.
        metrics: JSON values for the card, by label, in the order of `head`.
        trained_on: The fingerprint of each example's video, by name.

    Raises:
        ModelError: The head of `source` is corrupt.
    """
    new_names = {label.casefold() for label in metrics}
    rows = [i for i, label in enumerate(source.added_labels) if label.casefold() not in new_names]
    earlier = read_few_shot_head(source, head.mirrored_feature_count) if rows else head
    tensors = {
        "weights": np.vstack([earlier.weights[rows], head.weights]),
        "biases": np.append(earlier.biases[rows], head.biases),
    }
    earlier_metrics = source.training.get("finetuning", {})
    metrics = {x: earlier_metrics.get(x) for x in (source.added_labels[i] for i in rows)} | {
        **metrics
    }
    videos = dict(source.trained_on)
    for name, fingerprint in trained_on.items():
        is_name_taken = videos.get(name, fingerprint) != fingerprint
        videos[f"{fingerprint}/{name}" if is_name_taken else name] = fingerprint
    card = source.model_copy(update={
        "format": FINETUNED_MODEL_FORMAT, "name": directory.name, "trained_on": videos,
        "labels": (*source.base_labels, *metrics), "added_labels": tuple(metrics),
        "training": {"base_model": source.name} | source.training | {"finetuning": metrics},
    })  # fmt: skip
    directory.mkdir(parents=True, exist_ok=True)
    # Every file is complete before the first replaces one of an earlier model.
    with TemporaryDirectory(dir=directory, prefix=".tmp-") as staging_name:
        staging_directory = Path(staging_name)
        for name in SEGMENTER_FILE, SCORER_FILE:
            shutil.copyfile(source.directory / name, staging_directory / name)
        (staging_directory / FEW_SHOT_FILE).write_bytes(save(tensors))
        (staging_directory / CARD_FILE).write_text(card.model_dump_json(indent=1) + "\n", "utf-8")
        (directory / CARD_FILE).unlink(missing_ok=True)
        for name in SEGMENTER_FILE, SCORER_FILE, FEW_SHOT_FILE, CARD_FILE:
            (staging_directory / name).replace(directory / name)
