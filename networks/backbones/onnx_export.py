"""Export of the frozen backbones as 8-bit ONNX graphs, whose operators ONNX Runtime executes.

Weights use 7 bits: without VNNI, x86 kernels add pairs of products in 16 bits, which 8 overflow.
"""

import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_MAX_WEIGHT = 63


class ActivationStatistics(NamedTuple):
    """The statistics of each channel of an activation, measured on photographs."""

    mean: Tensor
    std: Tensor
    max: Tensor

    @property
    def scale(self) -> Tensor:
        """The value of one of 255 levels. Full equalization would make the weights uneven."""
        overall_max = self.max.max()
        return self.max.clamp(min=overall_max / 100) ** 0.75 * overall_max**0.25 / 255


class QuantizedLinear:
    """A linear layer whose input is quantized at run time. It can be exported, but not executed."""

    def __init__(self, weight: Tensor, bias: Tensor, inputs: ActivationStatistics) -> None:
        # SmoothQuant (Xiao et al., 2023): the weights absorb half of the inputs' outliers.
        self._gain = (weight.abs().amax(0).clamp(min=1e-6) / inputs.std).sqrt()
        levels, self._scales = _quantize_weight(weight / self._gain)
        self._levels, self._mean = levels.T.contiguous(), inputs.mean
        self._row_sums = levels.sum(1) * self._scales
        self._bias = bias + weight @ inputs.mean

    def __call__(self, x: Tensor) -> Tensor:
        x = (x - self._mean) * self._gain
        # Each token has its own range, so that the result does not depend on the batch.
        lows = x.amin(-1, keepdim=True)
        ranges = x.amax(-1, keepdim=True) - lows + 1e-6
        scale, zero_point = torch.tensor(1 / 255), torch.tensor(0, dtype=torch.uint8)
        levels = _emit_operator(
            "QuantizeLinear", [(x - lows) / ranges, scale, zero_point], x.shape, torch.uint8
        )
        y = _emit_operator(
            "com.microsoft::MatMulIntegerToFloat",
            [levels, self._levels, scale, self._scales, zero_point],
            (*x.shape[:-1], len(self._bias)),
        )
        return y * ranges + (lows * self._row_sums + self._bias)


class QuantizedConvolution:
    """A convolution between activations that are measured in each channel's `scale`.

    It can be exported, but not executed. Without `relu`, the result is signed.
    """

    def __init__(
        self,
        kernel: Tensor,
        bias: Tensor,
        stride: int,
        relu: bool,
        inputs: ActivationStatistics,
        outputs: ActivationStatistics,
    ) -> None:
        kernel = kernel * inputs.scale[:, None, None] / outputs.scale[:, None, None, None]
        self._levels, self._scales = _quantize_weight(kernel)
        rounding_error = kernel.sum((2, 3)) - self._levels.sum((2, 3)) * self._scales[:, None]
        bias = bias / outputs.scale + rounding_error @ (inputs.mean / inputs.scale)
        self._bias = (bias / self._scales).round().clamp(-(2**30), 2**30).int()
        self._stride, self._relu = stride, relu

    def __call__(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        kernel, bias = (
            _emit_operator("DequantizeLinear", [levels, self._scales], levels.shape, axis=0)
            for levels in (self._levels, self._bias)
        )
        y = torch.conv2d(x, kernel, bias, self._stride, kernel.shape[-1] // 2)
        if shortcut is None:
            return quantize_activation(y, signed=not self._relu)
        return quantize_activation(quantize_activation(y, signed=True) + shortcut)


def quantize_activation(x: Tensor, signed: bool = False) -> Tensor:
    """Round to uint8 levels: 0 to 255, which applies a ReLU, or -256 to 254 in steps of 2."""
    encoding = [torch.tensor(1.0 + signed), torch.tensor(128 * signed, dtype=torch.uint8)]
    levels = _emit_operator("QuantizeLinear", [x, *encoding], x.shape, torch.uint8)
    return _emit_operator("DequantizeLinear", [levels, *encoding], x.shape)


def export_graph(
    function: Callable[[Tensor], Any], example: Tensor, dynamic_axes: tuple[int, ...], path: Path
) -> None:
    """Write `function` as an ONNX file whose input, named `x`, may vary along `dynamic_axes`."""

    class Graph(nn.Module):
        def forward(self, x: Tensor) -> Any:
            return function(x)

    axes: Mapping[int, Any] = dict.fromkeys(dynamic_axes, torch.export.Dim.AUTO)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
        torch.onnx.export(
            Graph().eval(), (example,), path,
            dynamic_shapes=(axes,), external_data=False, verbose=False,
        )  # fmt: skip


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 weights and the scale of each output channel."""
    scales = weight.flatten(1).abs().amax(1).clamp(min=1e-6) / _MAX_WEIGHT
    levels = (weight.flatten(1) / scales[:, None]).round().to(torch.int8)
    return levels.reshape(weight.shape), scales


def _emit_operator(
    name: str,
    inputs: list[Tensor],
    shape: Any,
    dtype: torch.dtype = torch.float32,
    **attributes: int,
) -> Tensor:
    version = 1 if "::" in name else None
    return torch.onnx.ops.symbolic(
        name, inputs, dict(attributes), dtype=dtype, shape=shape, version=version
    )
