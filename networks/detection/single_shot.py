"""The single-shot detector, trained on a data set's actor boxes.

As in section 4 of the OJLA paper, it has an appearance output and a motion output. They share no
weights, so their errors differ. Each cell predicts a score, a box, and the error of each edge.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tubeflow.networks.backbones.detr import Pyramid
from tubeflow.networks.protocols import CELL_STRIDE, DensePredictions
from tubeflow.networks.segmentation.body_parts import PART_CODES
from tubeflow.networks.segmentation.pyramid_segmenter import (
    PyramidDecoder,
    build_block,
    upsample_to,
)

#: The motion network's input: pixels per cell, channels of 16 flow fields, channels of the parts.
MOTION_STRIDE, FLOW_PLANES, BODY_PLANES = 4, 32, 4
_TYPICAL_EXTENT_PX = 48


class DenseHead(nn.Conv2d):
    """Maps features at stride 8 to the predictions of one output."""

    @torch.no_grad()
    def __init__(self, width: int) -> None:
        super().__init__(width, 9, 1)
        self.weight.normal_(std=0.01)
        self.get_parameter("bias").copy_(torch.tensor([-4.0, 0, 0, 0, 0, -2, -2, -2, -2]))

    def predict_cells(self, features: Tensor) -> DensePredictions[Tensor]:
        """Decode features (B, C, H, W) to predictions with an output axis of length 1."""
        outputs = self(features).movedim(1, -1)[:, None].float()
        logits, extents, spreads = outputs.split([1, 4, 4], -1)
        to_top_left, to_bottom_right = (_TYPICAL_EXTENT_PX * F.softplus(extents + 0.5)).chunk(2, -1)
        cell_centres = compute_cell_centres(*features.shape[2:]).to(features.device)
        boxes = torch.cat([cell_centres - to_top_left, cell_centres + to_bottom_right], -1)
        return DensePredictions(logits[..., 0].sigmoid(), boxes, spreads.exp())


class AppearanceNet(nn.Module):
    """The appearance output, on the frozen feature pyramid."""

    def __init__(self) -> None:
        super().__init__()
        self.decoder, self.head = PyramidDecoder(), DenseHead(PyramidDecoder.width)

    def forward(self, pyramid: Pyramid) -> DensePredictions[Tensor]:
        return self.head.predict_cells(self.decoder(pyramid))


class MotionNet(nn.Module):
    """The motion output. Its input, from `build_motion_input`, has no appearance information."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            build_block(FLOW_PLANES + BODY_PLANES, 32, stride=2), build_block(32, 32)
        )
        self.middle = nn.Sequential(build_block(32, 64, stride=2), build_block(64, 64))
        self.coarse = nn.Sequential(
            build_block(64, 96, stride=2), build_block(96, 96), build_block(96, 64, dilation=2)
        )
        self.to_middle, self.to_fine, self.head = (
            build_block(64, 32),
            build_block(32, 32),
            DenseHead(32),
        )

    def forward(self, planes: Tensor) -> DensePredictions[Tensor]:
        flow, body = planes[..., :FLOW_PLANES] / 4, planes[..., FLOW_PLANES:] / 50
        compressed = flow * (flow.abs() + 1).rsqrt()
        fine = self.fine(torch.cat([compressed, body], -1).permute(0, 3, 1, 2))
        middle = self.middle(fine)
        middle = self.to_middle(middle + upsample_to(self.coarse(middle), middle))
        return self.head.predict_cells(self.to_fine(fine + upsample_to(middle, fine)))


class SingleShotDetector(nn.Module):
    """Both outputs of the detector."""

    def __init__(self) -> None:
        super().__init__()
        self.appearance, self.motion = AppearanceNet(), MotionNet()

    def forward(self, pyramid: Pyramid, planes: Tensor | None) -> DensePredictions[Tensor]:
        """Return the appearance output and, if `planes` is given, the motion output."""
        outputs = [self.appearance(pyramid), *([] if planes is None else [self.motion(planes)])]
        return DensePredictions(*(torch.cat(fields, 1) for fields in zip(*outputs, strict=True)))


def build_motion_input(flows: Tensor, part_logits: Tensor) -> Tensor:
    """Append the expected part code to int8 `flows` (B, H, W, 32), giving (B, H, W, 36)."""
    codes = 50 * torch.tensor(PART_CODES, device=part_logits.device).roll(1, 1)
    codes[1:, 0] = 127  # foreground replaces the side, which a horizontal flip would change
    probabilities = part_logits.movedim(1, -1)[:, : flows.shape[1], : flows.shape[2]].softmax(-1)
    expected_codes = (probabilities @ codes).round().to(torch.int8)
    return torch.cat([flows.to(codes.device), expected_codes], -1)


def compute_cell_centres(row_count: int, column_count: int) -> Tensor:
    """Return the x and y of each cell's centre in pixels, (row_count, column_count, 2)."""
    x, y = ((torch.arange(count) + 0.5) * CELL_STRIDE for count in (column_count, row_count))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
