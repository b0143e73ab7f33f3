"""The default body-part segmenter: a decoder on the person detector's frozen feature pyramid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tubeflow.networks.backbones.detr import PYRAMID_WIDTHS, Pyramid
from tubeflow.networks.segmentation.body_parts import PART_NAMES

#: Image pixels per cell of the segmenter's output.
STRIDE = 4


def build_block(
    in_channels: int, out_channels: int, kernel: int = 3, dilation: int = 1, stride: int = 1
) -> nn.Sequential:
    """Return a convolution with batch normalisation and a ReLU."""
    padding = dilation * (kernel // 2)
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def upsample_to(x: Tensor, finer: Tensor) -> Tensor:
    """Double the resolution of `x` (B, C, H, W), and crop it to the size of `finer`."""
    doubled = F.interpolate(x, scale_factor=2, mode="bilinear")
    return doubled[..., : finer.shape[2], : finer.shape[3]]


class PyramidDecoder(nn.Module):
    """Decodes a pyramid to features (B, 64, H / 8, W / 8)."""

    width = 64

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse, memory = PYRAMID_WIDTHS
        self.from_memory = build_block(memory, 128, 1)
        self.from_coarse = build_block(coarse, 128, 1)
        self.from_middle = build_block(middle, 128, 1)
        self.from_fine = build_block(fine, 48, 1)
        self.coarse = build_block(128, 128)
        self.middle = nn.Sequential(build_block(128, 128), build_block(128, 96, dilation=2))
        self.narrow = build_block(96 + 128, 48, 1)
        self.fine = nn.Sequential(build_block(48, 64), build_block(64, 64))

    def forward(self, pyramid: Pyramid) -> Tensor:
        x = self.coarse(self.from_coarse(pyramid.coarse) + self.from_memory(pyramid.memory))
        x = self.from_middle(pyramid.middle) + upsample_to(x, pyramid.middle)
        x = self.narrow(torch.cat([x, self.middle(x)], 1))
        x = self.from_fine(pyramid.fine) + upsample_to(x, pyramid.fine)
        return self.fine(x)


class PyramidSegmenter(PyramidDecoder):
    """Computes logits (B, 16, H / 4, W / 4) for the background and the fifteen parts."""

    def __init__(self) -> None:
        super().__init__()
        self.classify = nn.Sequential(nn.Conv2d(64, 4 * len(PART_NAMES), 1), nn.PixelShuffle(2))

    def forward(self, pyramid: Pyramid) -> Tensor:
        return self.classify(super().forward(pyramid))


def compute_part_maps(
    logits: Tensor, height: int, width: int, output_size: tuple[int, int] | None = None
) -> Tensor:
    """Convert the logits (B, 16, H / 4, W / 4) of images of `height` and `width` to part maps.

    Returns:
        uint8 (B, height, width), or of `output_size`, which is a width and a height.
    """
    output_width, output_height = output_size or (width, height)
    scales = (STRIDE * output_height / height, STRIDE * output_width / width)
    logits = logits.contiguous(memory_format=torch.channels_last)
    # The small excess keeps the product from being rounded down below the output's size.
    logits = F.interpolate(logits, scale_factor=[x + 1e-9 for x in scales], mode="bilinear")
    return logits.permute(0, 2, 3, 1)[:, :output_height, :output_width].argmax(-1).to(torch.uint8)


def drop_feature_maps(pyramid: Pyramid, drop_fraction: float) -> None:
    """Apply Fast-Net's feature-map dropout in place, the only augmentation of cached features."""
    for level in pyramid:
        level *= (torch.rand_like(level[:, :, :1, :1]) > drop_fraction) / (1 - drop_fraction)


def compute_part_loss(logits: Tensor, allowed_parts: Tensor) -> Tensor:
    """Return the cross-entropy against a set of parts per pixel.

    A mask labelled only "lower arm" thus trains the same outputs as one labelled "left hand".

    Args:
        logits: (B, 16, H, W).
        allowed_parts: Bit masks (B, H, W) in which bit p allows part p.
    """
    bits = torch.arange(len(PART_NAMES), device=logits.device)[:, None, None]
    is_allowed = (allowed_parts[:, None].int() >> bits) & 1
    likelihood = (logits.softmax(1) * is_allowed).sum(1)
    weight = 1 - 0.6 * is_allowed[:, 0]  # most pixels are background
    return -(weight * (likelihood + 1e-8).log()).mean()
