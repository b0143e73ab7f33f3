"""Measures the backbones' activations, to which their 8-bit layers are scaled."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from tubeflow.networks.backbones.detr import DetrLayers
from tubeflow.networks.backbones.weight_files import DETR_WEIGHTS, XCLIP_WEIGHTS
from tubeflow.networks.backbones.xclip_image import CROP_SIZE, XClipImageLayers


@torch.inference_mode()
def measure_activations(
    images: Iterable[Tensor], backbone_files: Mapping[str, Path]
) -> dict[str, Tensor]:
    """Run both backbones in float32 on uint8 RGB images (H, W, 3).

    Returns:
        Each quantized layer's `ActivationStatistics`, as float16 (3, channel_count).
    """
    samples: dict[str, list[Tensor]] = defaultdict(list)

    def record_activation(name: str, x: Tensor) -> None:
        x = x.flatten(0, -2)
        samples[name].append(torch.stack([x.mean(0), x.square().mean(0), x.abs().amax(0)]))

    detr = DetrLayers(backbone_files[DETR_WEIGHTS], torch.device("cpu"))
    xclip = XClipImageLayers(backbone_files[XCLIP_WEIGHTS], torch.device("cpu"))
    detr.observer = xclip.observer = record_activation
    for image in images:
        detr.detect_people(detr.compute_pyramid(image[None])[-1])
        xclip.encode_crops(F.interpolate(image.movedim(2, 0)[None], CROP_SIZE).movedim(1, 3))

    def combine_samples(mean: Tensor, square: Tensor, maximum: Tensor) -> Tensor:
        std = (square.mean(0) - mean.mean(0) ** 2).clamp(min=0).sqrt()
        return torch.stack([mean.mean(0), std.clamp(min=std.mean() / 20), maximum.amax(0)]).half()

    return {name: combine_samples(*torch.stack(rows, 1)) for name, rows in samples.items()}
