"""The frozen part of the RGB stream: X-CLIP's image encoder (Ni et al., 2022)."""

import torch
from torch import Tensor

from tubeflow.networks.backbones.frozen_layers import FrozenLayers
from tubeflow.networks.backbones.runtime import Backbone, GraphSpec

CROP_SIZE = 224
_PREFIX = "vision_model"
_PATCH_LAYER = f"{_PREFIX}.embeddings.patch_embedding"
_PATCH_SIZE = 32
_LAYER_COUNT = 12
_HEAD_COUNT = 12


class XClipImageLayers(FrozenLayers):
    """Encodes each image as a clip of one frame, so that windows can share a frame's result."""

    prefixes = (_PREFIX,)

    def prepare_weights(self) -> None:
        kernel = self.weights[f"{_PATCH_LAYER}.weight"]
        self.weights[f"{_PATCH_LAYER}.weight"] = kernel.permute(0, 2, 3, 1).flatten(1)
        self.weights[f"{_PATCH_LAYER}.bias"] = kernel.new_zeros(len(kernel))

    def encode_crops(self, crops: Tensor) -> tuple[Tensor]:
        pixels = self.standardize_images(crops)
        patches = pixels.unflatten(2, (-1, _PATCH_SIZE)).unflatten(1, (-1, _PATCH_SIZE))
        tokens = self.apply_linear(_PATCH_LAYER, patches.transpose(2, 3).flatten(3).flatten(1, 2))
        class_token = self.weights[f"{_PREFIX}.embeddings.class_embedding"]
        x = torch.cat([class_token.expand(crops.shape[0], 1, -1), tokens], 1)
        x = x + self.weights[f"{_PREFIX}.embeddings.position_embedding.weight"]
        x = self.apply_layer_norm(f"{_PREFIX}.pre_layernorm", x)
        for layer in range(_LAYER_COUNT):
            token_count = 1 if layer == _LAYER_COUNT - 1 else x.shape[1]
            x = self._apply_layer(f"{_PREFIX}.encoder.layers.{layer}", x, token_count)
        return (self.apply_layer_norm(f"{_PREFIX}.post_layernorm", x[:, 0]),)

    def _apply_layer(self, name: str, x: Tensor, token_count: int) -> Tensor:
        """Return the first `token_count` tokens after one more layer."""
        # With one frame, attention among the frames' messages reduces to its value path.
        message = self.apply_linear(f"{name}.message_fc", x[:, :1])
        value = self.apply_layer_norm(f"{name}.message_ln", message)
        value = self.apply_linear(f"{name}.message_attn.v_proj", value)
        message = message + self.apply_linear(f"{name}.message_attn.out_proj", value)

        y = self.apply_layer_norm(f"{name}.layer_norm1", torch.cat([x, message], 1))
        attended = self.apply_attention(f"{name}.self_attn", y[:, :token_count], y, y, _HEAD_COUNT)
        x = x[:, :token_count] + attended
        y = self.apply_linear(f"{name}.mlp.fc1", self.apply_layer_norm(f"{name}.layer_norm2", x))
        return x + self.apply_linear(f"{name}.mlp.fc2", y * torch.sigmoid(1.702 * y))


_ENCODER = GraphSpec(
    XClipImageLayers, "encode_crops", (2, CROP_SIZE, CROP_SIZE, 3), torch.uint8, (0,)
)


class XClipImageEncoder(Backbone):
    """Computes the appearance embedding of crops."""

    def __call__(self, crops: Tensor) -> Tensor:
        """Map uint8 RGB crops (B, CROP_SIZE, CROP_SIZE, 3) to (B, APPEARANCE_WIDTH)."""
        return self.run_graph(_ENCODER, crops)[0]
