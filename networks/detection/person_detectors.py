"""The segmenter and the two detectors that share DETR's feature pyramid."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tubeflow.networks.backbones.detr import Detr, Pyramid
from tubeflow.networks.backbones.pyramid_cache import cache_pyramids, read_pyramids
from tubeflow.networks.batch_executor import BatchExecutor, enter_inference_mode, stack_arrays
from tubeflow.networks.detection.box_regression import BoxHead
from tubeflow.networks.detection.single_shot import SingleShotDetector, build_motion_input
from tubeflow.networks.protocols import DensePredictions, KeyFrameBatch, PersonBoxes
from tubeflow.networks.segmentation.pyramid_segmenter import PyramidSegmenter, compute_part_maps


class PyramidNetworks:
    """A `PartSegmenter`, `PersonDetector` and `ActorDetector` with one backbone pass per batch."""

    def __init__(
        self,
        backbone: Detr,
        segmenter: PyramidSegmenter,
        executor: BatchExecutor,
        single_shot: SingleShotDetector | None = None,
        box_head: BoxHead | None = None,
    ) -> None:
        self.backbone, self.segmenter, self.single_shot = backbone, segmenter, single_shot
        self.box_head, self.executor, self.device = box_head, executor, backbone.device
        for network in filter(None, (segmenter, single_shot, box_head)):
            network.to(self.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def segment_parts(self, batch: KeyFrameBatch) -> NDArray[np.uint8]:
        """Return part maps (B, H, W)."""
        height, width, _ = batch.images[0].shape
        with enter_inference_mode(self.device):
            logits = self._get_part_logits(batch)
            return compute_part_maps(logits, height, width, batch.output_size).cpu().numpy()

    def detect_people(self, batch: KeyFrameBatch) -> list[PersonBoxes]:
        """Return DETR's 100 candidates for each key frame."""
        size = batch.output_size or batch.images[0].shape[1::-1]
        with enter_inference_mode(self.device):
            boxes, scores, embeddings = self.backbone.detect_people(self._get_pyramid(batch))
            boxes = boxes.float() * torch.tensor(size * 2, device=self.device)
        outputs = [boxes, scores, embeddings]
        if self.box_head:
            with torch.inference_mode():
                offsets = self.box_head.compute_offsets(
                    embeddings.float().flatten(0, 1), boxes.flatten(0, 1)
                )
            outputs.append(offsets.view_as(boxes))
        return [PersonBoxes(*row) for row in _split_rows(*outputs)]

    def detect_actors(self, batch: KeyFrameBatch) -> list[DensePredictions[NDArray[np.float32]]]:
        """Return the single-shot detector's predictions for each key frame."""
        assert self.single_shot
        with enter_inference_mode(self.device):
            planes = None
            if batch.motions:
                part_logits = self._get_part_logits(batch)
                planes = build_motion_input(stack_arrays(batch.motions), part_logits)
            predictions = self.single_shot(self._get_pyramid(batch), planes)
            return [DensePredictions(*row) for row in _split_rows(*predictions)]

    def cache_single_shot_inputs(
        self,
        images: Sequence[NDArray[np.uint8]],
        motions: Sequence[NDArray[np.int8]],
        directory: Path,
    ) -> list[tuple[Path, NDArray[np.int8]]]:
        """Return each image's pyramid, as a file in `directory`, and its motion network input."""

        def cache_batch(rows: slice) -> list[tuple[Path, NDArray[np.int8]]]:
            paths = cache_pyramids(stack_arrays(images[rows]), self.backbone, directory)
            part_logits = self.segmenter(read_pyramids(paths, self.device))
            planes = build_motion_input(stack_arrays(motions[rows]), part_logits).cpu().numpy()
            return list(zip(paths, planes, strict=True))

        with enter_inference_mode(self.device):
            return self.executor.map_batches(cache_batch, len(images))

    def _get_pyramid(self, batch: KeyFrameBatch) -> Pyramid:
        if "pyramid" not in batch.shared_features:
            images = stack_arrays(batch.images)
            if batch.cache_directory:
                paths = cache_pyramids(images, self.backbone, batch.cache_directory)
                batch.shared_features["pyramid"] = read_pyramids(paths, self.device)
            else:
                batch.shared_features["pyramid"] = self.backbone.compute_pyramid(images)
        return batch.shared_features["pyramid"]

    def _get_part_logits(self, batch: KeyFrameBatch) -> Tensor:
        if "part_logits" not in batch.shared_features:
            batch.shared_features["part_logits"] = self.segmenter(self._get_pyramid(batch))
        return batch.shared_features["part_logits"]


def _split_rows(*batches: Tensor) -> list[tuple[NDArray[np.float32], ...]]:
    return list(zip(*(batch.float().cpu().numpy() for batch in batches), strict=True))
