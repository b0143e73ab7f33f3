"""Layers that read their weights directly from a published checkpoint.

The backbones only run forward, so they are plain functions of the checkpoint's tensors. They load
in a fraction of a second, and need neither torchvision nor timm.
"""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from tubeflow.networks.backbones.onnx_export import ActivationStatistics, QuantizedLinear

#: The `ActivationStatistics` of both backbones, by layer name.
STATISTICS_FILE = Path(__file__).parents[1] / "models" / "activations.safetensors"
_MIN_QUANTIZED_WEIGHT_COUNT = 500_000


class FrozenLayers:
    """The tensors of a safetensors file whose names start with `prefixes`, on one device.

    With `quantized`, the large layers are 8-bit operators that can be exported but not executed.
    """

    prefixes: ClassVar[tuple[str, ...]] = ("",)

    def __init__(self, path: Path, device: torch.device, quantized: bool = False) -> None:
        self.device = device
        with safe_open(path, "pt", device=str(device)) as file:
            names = file.keys()
            self.weights: dict[str, Tensor] = {
                name: file.get_tensor(name) for name in names if name.startswith(self.prefixes)
            }
        #: Called with a layer's name and an activation whose channels are last.
        self.observer: Callable[[str, Tensor], None] = lambda name, x: None
        rows = load_file(STATISTICS_FILE) if quantized else {}
        self.statistics = {name: ActivationStatistics(*row.float()) for name, row in rows.items()}
        self._pixel_mean = torch.tensor([123.675, 116.28, 103.53], device=device)
        self._pixel_std = torch.tensor([58.395, 57.12, 57.375], device=device)
        self.prepare_weights()
        self._quantized_layers = {
            name: QuantizedLinear(*self.get_parameters(name), statistics)
            for name, statistics in self.statistics.items()
            if f"{name}.weight" in self.weights
        }

    def prepare_weights(self) -> None:
        """Derive further entries of `weights` from the checkpoint's."""

    def get_parameters(self, name: str) -> tuple[Tensor, Tensor]:
        """Return a layer's weight and bias."""
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        """Apply a linear layer to the last axis."""
        if name in self._quantized_layers:
            return self._quantized_layers[name](x)
        weight, bias = self.get_parameters(name)
        if weight.numel() >= _MIN_QUANTIZED_WEIGHT_COUNT:
            self.observer(name, x)
        return F.linear(x, weight, bias)

    def apply_layer_norm(self, name: str, x: Tensor) -> Tensor:
        """Normalize the last axis."""
        return F.layer_norm(x, x.shape[-1:], *self.get_parameters(name))

    def apply_attention(
        self,
        name: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        head_count: int,
    ) -> Tensor:
        """Apply multi-head attention to tokens (B, L, D)."""
        q, k, v = (
            self.apply_linear(f"{name}.{role}_proj", x).unflatten(-1, (head_count, -1))
            for role, x in zip("qkv", (query, key, value), strict=True)
        )
        attended = F.scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        )
        return self.apply_linear(f"{name}.out_proj", attended.transpose(1, 2).flatten(2))

    def standardize_images(self, images: Tensor) -> Tensor:
        """Standardize uint8 images (B, H, W, 3) with ImageNet's mean and deviation."""
        return (images.to(self.device).float() - self._pixel_mean) / self._pixel_std
