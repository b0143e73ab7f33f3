"""The architecture of the model `everyday`: a chain on fixed descriptors of each track."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from tubeflow.networks.backbones.detr import Detr
from tubeflow.networks.backbones.weight_files import DETR_WEIGHTS, XCLIP_WEIGHTS
from tubeflow.networks.backbones.xclip_text import XClipTextEncoder
from tubeflow.networks.batch_executor import BatchExecutor
from tubeflow.networks.classification.image_embedding import CropEncoder
from tubeflow.networks.classification.multi_label_head import MultiLabelHead
from tubeflow.networks.classification.text_scoring import IndependentTextScorer
from tubeflow.networks.detection.person_detectors import PyramidNetworks
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.loading.model_card import SCORER_FILE, SEGMENTER_FILE, ModelCard
from tubeflow.networks.loading.weights import load_weights
from tubeflow.networks.protocols import ActionScorer
from tubeflow.networks.segmentation.pyramid_segmenter import PyramidSegmenter


class DescriptorExtractor:
    """A `FeatureExtractor` of descriptors, which are embeddings already."""

    def extract_embeddings(self, clips: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """Stack the descriptors."""
        return np.stack(clips)


def load_components(
    card: ModelCard, device: torch.device, backbone_paths: Mapping[str, Path]
) -> PipelineComponents:
    """Implement `Architecture.load_components`."""
    segmenter = load_weights(PyramidSegmenter(), card.directory / SEGMENTER_FILE)
    executor = BatchExecutor(4 if device.type == "cpu" else 64)
    networks = PyramidNetworks(Detr(backbone_paths[DETR_WEIGHTS], device), segmenter, executor)

    @lru_cache(maxsize=1)
    def load_text_scorer(
        text_labels: tuple[str, ...], trained_labels: tuple[str, ...]
    ) -> ActionScorer:
        return IndependentTextScorer(XClipTextEncoder(backbone_paths), text_labels)

    return PipelineComponents(
        card=card,
        device=device,
        sampling_fps=12.5,
        key_frame_interval_s=0.24,
        adapts_resolution=True,
        interpolates_key_frames=True,
        clip_type="descriptor",
        score_type="independent",
        executor=executor,
        part_segmenter=networks,
        person_detector=networks,
        image_encoder=CropEncoder(backbone_paths[XCLIP_WEIGHTS], executor, device),
        feature_extractor=DescriptorExtractor(),
        action_scorer=load_weights(MultiLabelHead(card.labels), card.directory / SCORER_FILE),
        load_text_scorer=load_text_scorer,
    )
