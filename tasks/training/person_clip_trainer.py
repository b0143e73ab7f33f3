"""Trains the person-clip architecture: the single-shot detector, the box head and the chain."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file

from ojla import box_iou
from tubeflow.errors import DatasetError
from tubeflow.networks.backbones.detr import Detr
from tubeflow.networks.backbones.pyramid_cache import read_pyramids
from tubeflow.networks.backbones.weight_files import fetch_backbone_files
from tubeflow.networks.backbones.xclip_text import XClipTextEncoder
from tubeflow.networks.classification.chain import Chain
from tubeflow.networks.classification.person_clip_streams import initialize_rgb_link
from tubeflow.networks.detection.single_shot import SingleShotDetector
from tubeflow.networks.loading.model_card import SCORER_FILE, SEGMENTER_FILE, ModelCard
from tubeflow.networks.loading.model_loader import get_default_device, load_model, save_model
from tubeflow.networks.loading.person_clip_model import PersonClipComponents, TrainedHeads
from tubeflow.networks.loading.weights import load_weights
from tubeflow.networks.options import NetworkOptions, PeopleOptions
from tubeflow.networks.protocols import DensePredictions, PersonClip
from tubeflow.networks.training.chain_training import fit_chain
from tubeflow.networks.training.single_shot_training import CachedKeyFrames, fit_single_shot
from tubeflow.networks.training.training_loop import StepCallback
from tubeflow.storage.datasets.splits import Example
from tubeflow.storage.store.paths import get_pyramid_cache_directory, get_training_directory
from tubeflow.tasks.config.presets import select_card_settings
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.preprocessing.cue_extractor import FrameProgress
from tubeflow.tasks.tracking.box_fusion import propose_actor_boxes
from tubeflow.tasks.training.cache_keys import compute_training_key
from tubeflow.tasks.training.feature_cache import FeatureCache
from tubeflow.tasks.training.protocols import TrainedModel, TrainingStages
from tubeflow.tasks.training.target_assignment import NO_ACTION

logger = logging.getLogger(__name__)

# The model uses DETR's boxes if their recall reaches this value or the single-shot detector's.
_MIN_DETR_RECALL = 0.8
_MAX_RECALL_VIDEO_COUNT = 100
# Scales the text classifier that initializes the RGB link.
_TEXT_WEIGHT_SCALE = 0.25


class PersonClipTrainer:
    """The `Trainer` of the default preset. A cached video is a file of labelled person clips."""

    uses_base_model = True

    def train_model(
        self, run_config: RunConfig, labels: Sequence[str], stages: TrainingStages
    ) -> TrainedModel:
        # The detector is trained first, because it may supply the boxes of the chain's clips.
        key_frame_paths = list(stages.cache_key_frames().values())
        with stages.show_progress("Detector") as on_step:
            detector_directory, detector_losses = _fit_detector(
                key_frame_paths, run_config, stages.store_directory, on_step
            )
        run_config = RunConfig.load_for_model(
            detector_directory, list(run_config.setting_overrides)
        )
        logger.info("Boxes: %s", run_config.settings.people.boxes)

        clip_paths = list(stages.cache_person_clips(run_config).values())
        stages.release_workers(len(clip_paths))
        with stages.show_progress("Chain") as on_step:
            trained_labels, heads, chain_losses = _fit_heads(
                clip_paths, labels, run_config.settings, fetch_backbone_files(),
                stages.store_directory, torch.device(get_default_device()), on_step,
            )  # fmt: skip
        card = run_config.card
        detector_heads = load_weights(TrainedHeads(1, card.network), card.directory / SCORER_FILE)
        heads.single_shot = detector_heads.single_shot
        return TrainedModel(
            labels=trained_labels,
            heads=heads,
            segmenter_path=card.directory / SEGMENTER_FILE,
            card_settings=card.settings,
            trained_on=stages.fingerprints,
            losses={"the single-shot detector": detector_losses, "the chain": chain_losses},
        )

    def cache_ablation_inputs(
        self, run_config: RunConfig, stages: TrainingStages
    ) -> tuple[dict[str, Path], dict[str, Path]]:
        training_clips = stages.cache_person_clips(run_config)
        return training_clips, stages.cache_person_clips(run_config, is_test=True)

    def fit_classifier(
        self, videos: Sequence[Path], labels: Sequence[str], settings: Settings,
        backbone_paths: Mapping[str, Path], store_directory: Path, device: torch.device,
        on_step: StepCallback,
    ) -> tuple[tuple[str, ...], Chain]:  # fmt: skip
        trained_labels, heads, _ = _fit_heads(
            videos, labels, settings, backbone_paths, store_directory, device, on_step
        )
        return trained_labels, heads.chain

    def prepare_prediction(
        self, components: PersonClipComponents, example: Example, fingerprint: str,
        settings: Settings, store_directory: Path, report_progress: FrameProgress,
    ) -> tuple[Chain, Path]:  # fmt: skip
        cache = FeatureCache(
            example, fingerprint, components, settings, store_directory, report_progress
        )
        return components.heads.chain, cache.cache_person_clips(is_test=True)


def _fit_detector(
    key_frame_paths: Sequence[Path],
    run_config: RunConfig,
    store_directory: Path,
    on_step: StepCallback,
) -> tuple[Path, list[float]]:
    """Train the single-shot detector, and save it in an intermediate model with an untrained chain.

    Only the segmenter of `run_config.model` is reused; it was not trained on any video.

    Returns:
        The intermediate model's directory, and the loss of every step.
    """
    training, cache_directory = (
        run_config.settings.training,
        get_training_directory(store_directory),
    )
    step_count = training.detector_steps or training.steps
    schedule = training.model_copy(update={"steps": step_count, "detector_steps": None})
    base_model = load_model(run_config.model)
    assert isinstance(base_model, PersonClipComponents)
    networks = base_model.pyramid_networks
    pyramid_directory = get_pyramid_cache_directory(store_directory)
    videos = [
        CachedKeyFrames.read_file(path, pyramid_directory) for path in sorted(key_frame_paths)
    ]
    key = compute_training_key(sorted(path.name for path in key_frame_paths), schedule)

    torch.manual_seed(schedule.seed)
    heads = TrainedHeads(1, NetworkOptions())
    losses = fit_single_shot(
        heads.single_shot.to(base_model.device), networks.segmenter, videos, schedule,
        cache_directory / f"detector-{key}.pt", on_step,
    )  # fmt: skip
    detr_recall, single_shot_recall = _measure_recalls(networks.backbone, heads.single_shot, videos)
    boxes = "detr" if detr_recall >= min(single_shot_recall, _MIN_DETR_RECALL) else "single-shot"
    card = ModelCard(
        directory=cache_directory / f"detector-{key}",
        name="detector",
        labels=("action",),
        settings=select_card_settings([f"people.boxes={boxes}", *run_config.setting_overrides]),
        training={},
        trained_on={},
    )
    save_model(card, base_model.card.directory / SEGMENTER_FILE, heads.cpu())
    return card.directory, losses


def _fit_heads(
    clip_paths: Sequence[Path], labels: Sequence[str], settings: Settings,
    backbone_paths: Mapping[str, Path], store_directory: Path, device: torch.device,
    on_step: StepCallback,
) -> tuple[tuple[str, ...], TrainedHeads, list[float]]:  # fmt: skip
    """Fit the chain and the box head; return the labels that have clips, the heads and losses."""
    videos = [load_file(path) for path in sorted(clip_paths)]

    def concatenate_field(name: str) -> NDArray:
        return np.concatenate([video[name] for video in videos if name in video] or [np.empty(0)])

    clip_labels = concatenate_field("labels")
    label_indices = np.setdiff1d(clip_labels, NO_ACTION).astype(int)
    if not len(label_indices):
        raise DatasetError(
            "No detected person matches a ground-truth box, so there are no training clips. "
            "Check that the boxes and frame numbers of the annotations belong to these videos."
        )
    trained_labels = tuple(labels[index] for index in label_indices)
    targets = np.searchsorted(label_indices, clip_labels)
    targets[clip_labels == NO_ACTION] = len(label_indices)
    clips = [
        PersonClip(*fields)
        for video in videos
        for fields in zip(*(video.get(name, ()) for name in PersonClip._fields), strict=True)
    ]

    schedule = settings.training
    torch.manual_seed(schedule.seed)
    heads = TrainedHeads(len(trained_labels), settings.network)
    box_examples = list(map(concatenate_field, ("queries", "boxes", "ground_truth_boxes")))
    if len(box_examples[0]):
        heads.boxes.fit_weights(*map(torch.tensor, box_examples))
    embeddings = torch.from_numpy(concatenate_field("appearance")[:, 0])
    text_weights = XClipTextEncoder(backbone_paths).compute_linear_head(trained_labels, embeddings)
    initialize_rgb_link(heads.chain, _TEXT_WEIGHT_SCALE * text_weights)
    file_names = sorted(path.name for path in clip_paths)
    key = compute_training_key(file_names, trained_labels, settings.network, schedule)
    checkpoint_path = get_training_directory(store_directory) / f"chain-{key}.pt"
    losses = fit_chain(heads.chain.to(device), clips, targets, schedule, checkpoint_path, on_step)
    return trained_labels, heads, losses


@torch.inference_mode()
def _measure_recalls(
    detr: Detr, single_shot: SingleShotDetector, videos: Sequence[CachedKeyFrames]
) -> NDArray:
    """Return both detectors' recall at IoU 0.5, on one key frame of each of a sample of videos."""
    options, matches = PeopleOptions(), []
    for video in videos[:: -(-len(videos) // _MAX_RECALL_VIDEO_COUNT)]:
        annotated_indices = [index for index, boxes in enumerate(video.boxes) if len(boxes)]
        if not annotated_indices:
            continue
        index = annotated_indices[len(annotated_indices) // 2]
        pyramid = read_pyramids([video.pyramid_paths[index]], detr.device)
        boxes, scores, _ = (output[0].cpu().numpy() for output in detr.detect_people(pyramid))
        detr_boxes = boxes[scores >= options.min_confidence] * (video.frame_size * 2)
        outputs = single_shot(pyramid, video.read_motion(index)[None].to(detr.device))
        predictions = DensePredictions(*(output[0].cpu().numpy() for output in outputs))
        proposals = propose_actor_boxes(predictions, options.min_actor, options.max_people)
        actor_boxes = np.reshape([box for box, _ in proposals], (-1, 4))
        best_ious = [
            box_iou(video.boxes[index], detections).max(1, initial=0)
            for detections in (detr_boxes, actor_boxes)
        ]
        matches += list(np.transpose(best_ious) >= 0.5)
    return np.mean(matches or [[1, 1]], 0)
