"""A frozen ResNet-50 (He et al., 2016)."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tubeflow.networks.backbones.frozen_layers import FrozenLayers
from tubeflow.networks.backbones.onnx_export import (
    ActivationStatistics,
    QuantizedConvolution,
    quantize_activation,
)

_BLOCK_COUNTS = (3, 4, 6, 3)
type _Layer = Callable[..., Tensor]


class _Bottleneck(NamedTuple):
    reduce: _Layer
    spatial: _Layer
    expand: _Layer
    project: _Layer | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.expand(self.spatial(self.reduce(x)), self.project(x) if self.project else x)


class ResNet:
    """The ResNet-50 that `layers` has under `prefix`.

    An activation is observed under the name of the convolution that produces it. Those that
    shortcuts carry through a stage share their scales, and are observed under the stage's name too.
    """

    def __init__(self, layers: FrozenLayers, prefix: str) -> None:
        self._layers, self._prefix = layers, prefix
        self._stem = self._fold_batch_norm("conv1", "bn1")
        self._stages = [
            [self._build_bottleneck(stage, block) for block in range(block_count)]
            for stage, block_count in enumerate(_BLOCK_COUNTS, 1)
        ]
        names = [f"layer{stage}" for stage in range(5)] if layers.statistics else []
        self._scales = [layers.statistics[name].scale[:, None, None] for name in names]

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Map standardized images (B, 3, H, W) to feature maps at strides 8, 16 and 32."""
        x = F.max_pool2d(F.conv2d(images, *self._stem, 2, 3), 3, 2, 1)
        x = quantize_activation(x / self._scales[0]) if self._scales else x.relu_()
        self._layers.observer("layer0", x.movedim(1, -1))
        feature_maps = []
        for stage, blocks in enumerate(self._stages, 1):
            for block in blocks:
                x = block(x)
            if stage > 1:
                feature_maps.append(x * self._scales[stage] if self._scales else x)
        return feature_maps

    def _build_bottleneck(self, stage: int, block: int) -> _Bottleneck:
        name, stride = f"layer{stage}.{block}", 2 if block == 0 and stage > 1 else 1
        if block:
            source = f"layer{stage}.{block - 1}.conv3"
        else:
            source = f"layer{stage - 1}.{_BLOCK_COUNTS[stage - 2] - 1}.conv3"
            source = source if stage > 1 else "layer0"
        first, second, third = (f"{name}.conv{number}" for number in (1, 2, 3))
        projection = f"{name}.downsample.0", f"{name}.downsample.1", stride, source, third
        return _Bottleneck(
            self._build_layer(first, f"{name}.bn1", 1, source, first),
            self._build_layer(second, f"{name}.bn2", stride, first, second),
            self._build_layer(third, f"{name}.bn3", 1, second, third),
            None if block else self._build_layer(*projection),
        )

    def _build_layer(self, name: str, norm: str, stride: int, source: str, result: str) -> _Layer:
        kernel, bias = self._fold_batch_norm(name, norm)
        relu = name == result
        if self._layers.statistics:
            inputs, outputs = self._get_statistics(source), self._get_statistics(result)
            return QuantizedConvolution(kernel, bias, stride, relu, inputs, outputs)
        kernel = kernel.contiguous(memory_format=torch.channels_last)
        return partial(self._apply_convolution, name, kernel, bias, stride, relu)

    def _get_statistics(self, name: str) -> ActivationStatistics:
        statistics = self._layers.statistics
        shared_name = name.partition(".")[0] if name.endswith("conv3") else name
        return statistics[name]._replace(max=statistics[shared_name].max)

    def _apply_convolution(
        self, name: str, kernel: Tensor, bias: Tensor, stride: int, relu: bool,
        x: Tensor, shortcut: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        y = F.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2)
        y = y if shortcut is None else y.add_(shortcut)
        if relu:
            self._layers.observer(name, y.relu_().movedim(1, -1))
        if shortcut is not None or not relu:
            self._layers.observer(name.partition(".")[0], y.movedim(1, -1))
        return y

    def _fold_batch_norm(self, name: str, norm: str) -> tuple[Tensor, Tensor]:
        """Return a convolution's kernel and bias, with the following batch norm folded in."""
        gain, bias, mean, variance = (
            self._layers.weights[f"{self._prefix}.{norm}.{field}"]
            for field in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain * (variance + 1e-5).rsqrt()
        kernel = self._layers.weights[f"{self._prefix}.{name}.weight"]
        return kernel * gain[:, None, None, None], bias - gain * mean
