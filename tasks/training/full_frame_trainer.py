"""Trains the full-frame architecture of the chained paper: Fast-Net and one chain per sampling."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from tubeflow.errors import DatasetError
from tubeflow.networks.backbones.weight_files import fetch_backbone_file
from tubeflow.networks.classification.full_frame_clips import ChainEnsemble, sample_windows
from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.networks.loading.full_frame_model import FullFrameComponents
from tubeflow.networks.loading.model_card import SEGMENTER_FILE
from tubeflow.networks.loading.model_loader import get_default_device
from tubeflow.networks.options import NetworkOptions, Sampling
from tubeflow.networks.training.chain_training import FullFrameTrainingJob
from tubeflow.networks.training.distributed import run_distributed
from tubeflow.networks.training.training_loop import StepCallback
from tubeflow.storage.datasets.splits import Example
from tubeflow.storage.store.paths import get_training_directory
from tubeflow.storage.video import compute_fingerprint
from tubeflow.tasks.config.presets import select_card_settings
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.preprocessing.cue_extractor import FrameProgress
from tubeflow.tasks.preprocessing.frame_stacks import FrameStack, FrameStackCache
from tubeflow.tasks.training.cache_keys import compute_training_key
from tubeflow.tasks.training.protocols import TrainedModel, TrainingStages


class FullFrameTrainer:
    """The `Trainer` of the preset `paper`. A cached video is a frame stack."""

    uses_base_model = False

    def train_model(
        self, run_config: RunConfig, labels: Sequence[str], stages: TrainingStages
    ) -> TrainedModel:
        settings = run_config.settings
        fastnet = stages.prepare_fastnet(settings)
        frame_stacks = list(stages.cache_frame_stacks(settings, fastnet).values())
        stages.release_workers(len(frame_stacks))
        with stages.show_progress("Chain") as on_step:
            ensemble, losses = _fit_ensemble(
                frame_stacks, len(labels), settings, find_initial_weights(settings),
                stages.store_directory, torch.device(get_default_device()),
                _select_process_count(settings), on_step,
            )  # fmt: skip
        return TrainedModel(
            labels=tuple(labels),
            heads=ensemble,
            segmenter_path=fastnet.weights_path,
            card_settings=select_card_settings(list(run_config.setting_overrides)),
            trained_on=fastnet.trained_on | stages.fingerprints,
            losses=fastnet.losses | losses,
        )

    def cache_ablation_inputs(
        self, run_config: RunConfig, stages: TrainingStages
    ) -> tuple[dict[str, FrameStack], dict[str, FrameStack]]:
        settings = run_config.settings
        fastnet = stages.prepare_fastnet(settings)
        training_stacks = stages.cache_frame_stacks(settings, fastnet)
        return training_stacks, stages.cache_frame_stacks(settings, fastnet, is_test=True)

    def fit_classifier(
        self, videos: Sequence[FrameStack], labels: Sequence[str], settings: Settings,
        backbone_paths: Mapping[str, Path], store_directory: Path, device: torch.device,
        on_step: StepCallback,
    ) -> tuple[tuple[str, ...], ChainEnsemble]:  # fmt: skip
        weights_path = find_initial_weights(settings, backbone_paths)
        ensemble, _ = _fit_ensemble(
            videos, len(labels), settings, weights_path, store_directory, device, 1, on_step
        )
        return tuple(labels), ensemble

    def prepare_prediction(
        self, components: FullFrameComponents, example: Example, fingerprint: str,
        settings: Settings, store_directory: Path, report_progress: FrameProgress,
    ) -> tuple[ChainEnsemble, FrameStack]:  # fmt: skip
        card = components.card
        digest = _compute_fastnet_fingerprint(card.directory, card.segmenter_digest)
        cache = FrameStackCache(components.fastnet, digest, card.network, settings, store_directory)
        return components.ensemble, cache.cache_frame_stack(example, fingerprint, report_progress)


def list_training_windows(
    frame_stacks: Sequence[FrameStack], options: NetworkOptions, sampling: Sampling
) -> NDArray[np.int64]:
    """List a window once per action that covers half of it, or that lies half inside it.

    Returns:
        (window_count, 3): the frame stack's index, the start frame and the class index.

    Raises:
        DatasetError: No window overlaps an action.
    """
    rows = [
        (index, frames[0], label)
        for index, frame_stack in enumerate(frame_stacks)
        for frames in sample_windows(frame_stack.frame_count, options.frames, sampling)
        for label, start, stop in frame_stack.actions
        if 2 * ((start <= frames) & (frames < stop)).sum() >= min(len(frames), stop - start)
    ]
    if not rows:
        raise DatasetError(
            "No training video has an action within its frames. Check the annotations."
        )
    return np.array(rows)


def find_initial_weights(
    settings: Settings, backbone_paths: Mapping[str, Path] | None = None
) -> Path | None:
    """Return `training.start_from`, or else the architecture's pretrained weights, if any.

    Args:
        backbone_paths: Backbone files by name, for a process that must not download them.
    """
    name = get_architecture(settings.network).initial_weights
    if settings.training.start_from or not name or settings.network.width < 1:
        return settings.training.start_from
    return backbone_paths[name] if backbone_paths else fetch_backbone_file(name)


def _fit_ensemble(
    frame_stacks: Sequence[FrameStack], class_count: int, settings: Settings,
    initial_weights_path: Path | None, store_directory: Path, device: torch.device,
    process_count: int, on_step: StepCallback,
) -> tuple[ChainEnsemble, dict[str, list[float]]]:  # fmt: skip
    """Train one chain per `network.sampling`; return them and the losses of each."""
    frame_stacks, options, schedule = sorted(frame_stacks), settings.network, settings.training
    paths = [frame_stack.path for frame_stack in frame_stacks]
    chains, losses = [], {}
    for sampling in options.sampling:
        windows = list_training_windows(frame_stacks, options, sampling)
        key = compute_training_key(
            [path.name for path in paths],
            windows.tolist(),
            class_count,
            options.model_copy(update={"sampling": (sampling,)}),
            schedule.model_copy(update={"start_from": None, "processes": None}),
            initial_weights_path and compute_fingerprint(initial_weights_path),
        )
        job = FullFrameTrainingJob(
            paths, windows, class_count, options, sampling, schedule, initial_weights_path,
            get_training_directory(store_directory) / f"chain-{key}.pt",
        )  # fmt: skip
        chain, chain_losses = run_distributed(job, process_count, device, on_step)
        chains.append(chain)
        losses[f"the chain on {sampling} frames"] = chain_losses
    return ChainEnsemble(chains, options), losses


@lru_cache(maxsize=1)
def _compute_fastnet_fingerprint(model_directory: Path, segmenter_digest: str) -> str:
    """Hash the weights once per model. `segmenter_digest` only invalidates the cache."""
    return compute_fingerprint(model_directory / SEGMENTER_FILE)


def _select_process_count(settings: Settings) -> int:
    """Return `training.processes`, or else the largest GPU count that divides the batch size."""
    training, gpu_count = settings.training, max(torch.cuda.device_count(), 1)
    divisors = (count for count in range(1, gpu_count + 1) if training.batch % count == 0)
    return training.processes or max(divisors)
