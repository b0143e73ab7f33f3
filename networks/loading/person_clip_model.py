"""The person-clip architecture of the default preset: small heads on frozen DETR and X-CLIP."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import nn

from tubeflow.networks.backbones.detr import Detr
from tubeflow.networks.backbones.weight_files import DETR_WEIGHTS, XCLIP_WEIGHTS
from tubeflow.networks.backbones.xclip_text import XClipTextEncoder
from tubeflow.networks.batch_executor import BatchExecutor
from tubeflow.networks.classification.image_embedding import CropEncoder
from tubeflow.networks.classification.person_clip import (
    PersonClipExtractor,
    PersonClipScorer,
)
from tubeflow.networks.classification.person_clip_streams import build_person_clip_chain
from tubeflow.networks.classification.text_scoring import CompetingTextScorer
from tubeflow.networks.detection.box_regression import BoxHead
from tubeflow.networks.detection.person_detectors import PyramidNetworks
from tubeflow.networks.detection.single_shot import SingleShotDetector
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.loading.model_card import SCORER_FILE, SEGMENTER_FILE, ModelCard
from tubeflow.networks.loading.weights import load_weights
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.protocols import ActionScorer
from tubeflow.networks.segmentation.pyramid_segmenter import PyramidSegmenter


class TrainedHeads(nn.Module):
    """The networks that are trained on an action data set: the contents of `SCORER_FILE`."""

    def __init__(self, action_count: int, options: NetworkOptions) -> None:
        super().__init__()
        self.chain = build_person_clip_chain(action_count, options)
        self.single_shot = SingleShotDetector()
        self.boxes = BoxHead()


@dataclass(frozen=True, kw_only=True)
class PersonClipComponents(PipelineComponents):
    """The components, and the modules behind them for training."""

    heads: TrainedHeads
    pyramid_networks: PyramidNetworks


def load_components(
    card: ModelCard, device: torch.device, backbone_paths: Mapping[str, Path]
) -> PersonClipComponents:
    """Implement `Architecture.load_components`."""
    segmenter = load_weights(PyramidSegmenter(), card.directory / SEGMENTER_FILE)
    heads = load_weights(TrainedHeads(len(card.labels), card.network), card.directory / SCORER_FILE)
    heads.to(device)
    executor = BatchExecutor(4 if device.type == "cpu" else 64)
    detr = Detr(backbone_paths[DETR_WEIGHTS], device)
    networks = PyramidNetworks(detr, segmenter, executor, heads.single_shot, heads.boxes)

    @lru_cache(maxsize=1)
    def load_text_scorer(
        text_labels: tuple[str, ...], trained_labels: tuple[str, ...]
    ) -> ActionScorer:
        encoder = XClipTextEncoder(backbone_paths)
        return CompetingTextScorer(encoder, text_labels, trained_labels)

    return PersonClipComponents(
        card=card,
        device=device,
        key_frame_interval_s=1 / 3,  # 8 frames, half of a clip, from 23 frames a second on.
        clip_type="person",
        score_type="exclusive",
        executor=executor,
        part_segmenter=networks,
        person_detector=networks,
        actor_detector=networks,
        image_encoder=CropEncoder(backbone_paths[XCLIP_WEIGHTS], executor, device),
        feature_extractor=PersonClipExtractor(heads.chain),
        action_scorer=PersonClipScorer(heads.chain),
        load_text_scorer=load_text_scorer,
        heads=heads,
        pyramid_networks=networks,
    )
