"""The full-frame architecture of the preset `paper`: Fast-Net, and C3D or TSN streams."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from tubeflow.networks.batch_executor import BatchExecutor
from tubeflow.networks.classification.full_frame_clips import (
    ChainEnsemble,
    FullFrameExtractor,
    FullFrameScorer,
)
from tubeflow.networks.classification.full_frame_streams import build_full_frame_chain
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.loading.model_card import SCORER_FILE, SEGMENTER_FILE, ModelCard
from tubeflow.networks.loading.weights import load_weights
from tubeflow.networks.segmentation.fastnet import FRAME_BATCH_SIZE, FastNet


@dataclass(frozen=True, kw_only=True)
class FullFrameComponents(PipelineComponents):
    """The components, and the modules behind them for classification."""

    fastnet: FastNet
    ensemble: ChainEnsemble


def load_components(
    card: ModelCard, device: torch.device, backbone_paths: Mapping[str, Path]
) -> FullFrameComponents:
    """Implement `Architecture.load_components`. Detection uses the ensemble's first chain."""
    options = card.network
    with torch.device("meta"):
        chains = [build_full_frame_chain(len(card.labels), options) for _ in options.sampling]
    ensemble = ChainEnsemble(chains, options).to_empty(device=device)
    load_weights(ensemble, card.directory / SCORER_FILE)
    fastnet = load_weights(FastNet(options), card.directory / SEGMENTER_FILE).to(device)
    return FullFrameComponents(
        card=card,
        device=device,
        key_frame_interval_s=0,
        clip_type="full_frame",
        score_type="independent",  # The softmax has no class for no action.
        executor=BatchExecutor(FRAME_BATCH_SIZE),
        part_segmenter=fastnet,
        feature_extractor=FullFrameExtractor(chains[0], options.size),
        action_scorer=FullFrameScorer(),
        fastnet=fastnet,
        ensemble=ensemble,
    )
