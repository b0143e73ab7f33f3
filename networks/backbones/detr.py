"""The person detector: DETR with a ResNet-50 (Carion et al., 2020), as trained on COCO."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tubeflow.networks.backbones.frozen_layers import FrozenLayers
from tubeflow.networks.backbones.resnet import ResNet
from tubeflow.networks.backbones.runtime import Backbone, GraphSpec

QUERY_WIDTH = 256
QUERY_COUNT = 100
PYRAMID_WIDTHS = (512, 1024, 2048, QUERY_WIDTH)
_LAYER_COUNT = 6
_HEAD_COUNT = 8
_PERSON_CLASS = 1


class Pyramid(NamedTuple):
    """Feature maps (B, C, H, W) at strides 8, 16 and 32, and the transformer's at stride 32."""

    fine: Tensor
    middle: Tensor
    coarse: Tensor
    memory: Tensor


class DetrLayers(FrozenLayers):
    """DETR's computation. `Detr` documents the two methods."""

    def prepare_weights(self) -> None:
        self._resnet = ResNet(self, "model.backbone.conv_encoder.model")

    def compute_pyramid(self, images: Tensor) -> tuple[Tensor, ...]:
        fine, middle, coarse = self._resnet(self.standardize_images(images).permute(0, 3, 1, 2))
        grid = F.conv2d(coarse, *self.get_parameters("model.input_projection"))
        x, positions = grid.flatten(2).mT, _encode_positions(grid)
        for layer in range(_LAYER_COUNT):
            name = f"model.encoder.layers.{layer}"
            keys = x + positions
            x = self._add_attention(f"{name}.self_attn", x, keys, keys, x)
            x = self._add_feed_forward(name, x)
        return fine, middle, coarse, x.mT.reshape(grid.shape)

    def detect_people(self, memory: Tensor) -> tuple[Tensor, ...]:
        values = memory.flatten(2).mT
        keys = values + _encode_positions(memory)
        queries = self.weights["model.query_position_embeddings.weight"]
        queries = queries.expand(memory.shape[0], -1, -1)
        x = torch.zeros_like(queries)
        for layer in range(_LAYER_COUNT):
            name = f"model.decoder.layers.{layer}"
            x = self._add_attention(f"{name}.self_attn", x, x + queries, x + queries, x)
            x = self._add_attention(f"{name}.encoder_attn", x, x + queries, keys, values)
            x = self._add_feed_forward(name, x)
        x = self.apply_layer_norm("model.decoder.layernorm", x)

        hidden = self.apply_linear("bbox_predictor.layers.0", x).relu()
        hidden = self.apply_linear("bbox_predictor.layers.1", hidden).relu()
        box_logits = self.apply_linear("bbox_predictor.layers.2", hidden).float()
        centre, size = box_logits.sigmoid().chunk(2, -1)
        boxes = torch.cat([centre - size / 2, centre + size / 2], -1).clamp(0, 1)
        class_scores = self.apply_linear("class_labels_classifier", x).softmax(-1)
        return boxes, class_scores[..., _PERSON_CLASS], x

    def _add_attention(
        self, name: str, x: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        attended = self.apply_attention(name, query, key, value, _HEAD_COUNT)
        return self.apply_layer_norm(f"{name}_layer_norm", x + attended)

    def _add_feed_forward(self, name: str, x: Tensor) -> Tensor:
        y = self.apply_linear(f"{name}.fc2", self.apply_linear(f"{name}.fc1", x).relu())
        return self.apply_layer_norm(f"{name}.final_layer_norm", x + y)


_ENCODER = GraphSpec(DetrLayers, "compute_pyramid", (1, 240, 320, 3), torch.uint8, (1, 2))
_DECODER = GraphSpec(DetrLayers, "detect_people", (1, QUERY_WIDTH, 8, 10), torch.float32, (2, 3))


class Detr(Backbone):
    """Computes the feature pyramid, which other networks share, and the people in it."""

    def compute_pyramid(self, images: Tensor) -> Pyramid:
        """Encode uint8 RGB images (B, H, W, 3)."""
        return Pyramid(*self.run_graph(_ENCODER, images))

    def detect_people(self, pyramid: Pyramid) -> tuple[Tensor, ...]:
        """Decode a pyramid.

        Returns:
            For each query: its box as fractions of the image (B, QUERY_COUNT, 4), the probability
            of a person (B, QUERY_COUNT), and its embedding (B, QUERY_COUNT, QUERY_WIDTH).
        """
        return self.run_graph(_DECODER, pyramid.memory)


def _encode_positions(grid: Tensor) -> Tensor:
    """Return the sine position encoding (H * W, C) of a feature map (B, C, H, W)."""
    _, channel_count, height, width = grid.shape
    period_count = channel_count // 4
    periods = 10_000 ** (torch.arange(period_count, device=grid.device) / period_count)

    def encode_axis(length: int) -> Tensor:
        turns = torch.arange(1, length + 1, device=grid.device) / length
        angles = 2 * math.pi * turns[:, None] / periods
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    rows = encode_axis(height)[:, None].expand(-1, width, -1)
    columns = encode_axis(width)[None].expand(height, -1, -1)
    return torch.cat([rows, columns], -1).flatten(0, 1)
