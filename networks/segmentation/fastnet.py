"""Fast-Net (Oliveira et al., 2016), the body-part segmenter of the chained paper's section 3.2."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from tubeflow.networks.backbones.checkpoint_import import copy_layers, read_layers
from tubeflow.networks.batch_executor import stack_arrays
from tubeflow.networks.classification.full_frame_streams import (
    VGG16,
    build_stages,
    get_weighted_layers,
    scale_width,
)
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.protocols import KeyFrameBatch
from tubeflow.networks.segmentation.body_parts import PART_NAMES

#: The number of frames per inference batch.
FRAME_BATCH_SIZE = 16
_PART_COUNT = len(PART_NAMES)
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class FastNet(nn.Module):
    """Figure 2: VGG-16, then five up-convolutions with skips from pools 4 to 1."""

    def __init__(self, options: NetworkOptions) -> None:
        super().__init__()
        self.size, multiplier = options.parts_size, options.parts_width
        self.encoder = nn.ModuleList(build_stages(VGG16, 3, multiplier))
        *skip_widths, last_width = (
            scale_width(stage[-1], multiplier) for stage in VGG16.stage_widths
        )
        middle_width = scale_width(1024, multiplier)
        self.middle = nn.Sequential(
            nn.Conv2d(last_width, middle_width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(middle_width, _PART_COUNT, 1),
        )
        self.skips = nn.ModuleList(
            nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(width, _PART_COUNT, 3, padding=1))
            for width in skip_widths[::-1]
        )
        self.ups = nn.ModuleList(_build_up_convolution() for _ in self.encoder)
        for skip in get_weighted_layers(self.skips).values():
            nn.init.zeros_(skip.get_parameter("weight"))

    def forward(self, images: Tensor) -> Tensor:
        """Return logits (B, 16, H, W) of images (B, 3, H, W) with values from 0 to 255."""
        mean, std = images.new_tensor([_MEAN, _STD])[..., None, None]
        pools = [(images - mean) / std]
        for stage in self.encoder:
            pools.append(F.max_pool2d(stage(pools[-1]), 2, ceil_mode=True))
        x = self.middle(pools.pop())
        for up, skip, finer in zip(self.ups, [*self.skips, None], pools[::-1], strict=True):
            x = up(x)[..., : finer.shape[2], : finer.shape[3]]
            x = x + skip(finer) if skip else x
        return x

    def load_vgg_weights(self, path: Path) -> None:
        """Initialise the encoder from a VGG-16 checkpoint."""
        copy_layers(path, read_layers(path), get_weighted_layers(self.encoder))

    @torch.inference_mode()
    def segment_parts(self, batch: KeyFrameBatch) -> NDArray[np.uint8]:
        """Return part maps (B, H, W) at the size of the batch's images."""
        images = stack_arrays(batch.images).permute(0, 3, 1, 2)
        resized = F.interpolate(images, self.size, mode="bilinear", antialias=True)
        logits = self(resized.to(next(self.parameters()).device).float())
        parts = logits.movedim(1, -1).contiguous().argmax(-1).to(torch.uint8)
        parts = F.interpolate(parts[:, None], images.shape[2:], mode="nearest-exact")
        return parts[:, 0].cpu().numpy()


@torch.no_grad()
def _build_up_convolution() -> nn.ConvTranspose2d:
    """Return a transposed convolution that is initialised to bilinear interpolation."""
    layer = nn.ConvTranspose2d(_PART_COUNT, _PART_COUNT, 4, 2, 1, bias=False)
    ramp = torch.tensor([1, 3, 3, 1]) / 4
    layer.weight.copy_(torch.eye(_PART_COUNT)[..., None, None] * ramp.outer(ramp))
    return layer
