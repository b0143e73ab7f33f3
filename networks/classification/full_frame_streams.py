"""The chained paper's streams: C3D (section 4.2), or TSN on VGG-16 (section 5.2.1)."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tubeflow.networks.backbones.checkpoint_import import copy_layers, read_layers
from tubeflow.networks.classification.chain import Chain, Stream
from tubeflow.networks.options import SNIPPET_FRAMES, NetworkOptions


class StreamLayout(NamedTuple):
    """The convolution widths of each stage, the width of FC6 and FC7, and the kernels' rank."""

    stage_widths: tuple[tuple[int, ...], ...]
    dense_width: int
    is_2d: bool = False


VGG16 = StreamLayout(((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3), 4096, is_2d=True)
_LAYOUTS = {
    "c3d": StreamLayout(((64,), (128,), (256,) * 2, (512,) * 2, (512,) * 2), 4096),
    "c3d-small": StreamLayout(((64,), (128,), (256,), (256,), (256,)), 2048),
    "tsn": VGG16,
}
# The mean and the standard deviation that normalise pixel values, by the origin of the weights.
_DEFAULT_SCALE, _SPORTS_SCALE, _IMAGENET_SCALE = (128.0, 64.0), (97.0, 1.0), (114.5, 57.6)


def scale_width(width: int, multiplier: float) -> int:
    """Return a layer's channel count under a width multiplier, at least 4."""
    return max(round(width * multiplier), 4)


def build_stages(layout: StreamLayout, in_channels: int, multiplier: float) -> list[nn.Sequential]:
    """Return each stage's convolutions, named as in the papers, without its pooling."""
    convolution, norm = (nn.Conv2d, nn.BatchNorm2d) if layout.is_2d else (nn.Conv3d, nn.BatchNorm3d)
    stages = []
    for stage_number, widths in enumerate(layout.stage_widths, 1):
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for letter, full_width in zip("abc", widths, strict=False):
            width, name = scale_width(full_width, multiplier), f"{stage_number}{letter}"
            layers[f"conv{name}"] = _initialize_kaiming(convolution(in_channels, width, 3, 1, 1))
            if multiplier < 1:
                layers[f"norm{name}"] = norm(width)
            layers[f"relu{name}"] = nn.ReLU(inplace=True)
            in_channels = width
        stages.append(nn.Sequential(layers))
    return stages


def get_weighted_layers(module: nn.Module) -> dict[str, nn.Module]:
    """Return the convolutions and linear layers by their unqualified names, in order."""
    return {
        name.rpartition(".")[2]: layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.Linear)
    }


def _initialize_kaiming(layer: nn.Module) -> nn.Module:
    nn.init.kaiming_normal_(layer.get_parameter("weight"), nonlinearity="relu")
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def _build_dense(name: str, in_width: int, out_width: int, multiplier: float) -> nn.Sequential:
    layers = OrderedDict({name: _initialize_kaiming(nn.Linear(in_width, out_width))})
    if multiplier < 1:
        layers["norm"] = nn.BatchNorm1d(out_width)
    layers.update(relu=nn.ReLU(), drop=nn.Dropout())
    return nn.Sequential(layers)


class FullFrameStream(Stream):
    """Maps one cue's images (B, 3, T, H, W), with values from 0 to 255, to the fusion layer."""

    scale: Tensor

    def __init__(self, cue: str, options: NetworkOptions) -> None:
        super().__init__()
        layout, multiplier = _LAYOUTS[options.net], options.width
        self.cue, self.is_2d = cue, layout.is_2d
        #: TSN reads a stack of flow images per segment, but one image of the other cues.
        self.stacked_image_count = SNIPPET_FRAMES if self.is_2d and cue == "flow" else 1
        self.width = scale_width(layout.dense_width, multiplier)
        self.register_buffer("scale", torch.tensor(_DEFAULT_SCALE))
        self.convolutions = nn.Sequential()
        stages = build_stages(layout, 3 * self.stacked_image_count, multiplier)
        for stage, pool in zip(stages, self._build_pools(), strict=True):
            self.convolutions.extend([stage, pool])
        side = -(-options.size // 32) if self.is_2d else options.size // 32 + 1
        in_width = scale_width(layout.stage_widths[-1][-1], multiplier) * side**2
        self.dense = nn.Sequential(_build_dense("fc6", in_width, self.width, multiplier))
        if options.fuse_at == "fc7":
            self.dense.append(_build_dense("fc7", self.width, self.width, multiplier))

    def _build_pools(self) -> list[nn.Module]:
        if self.is_2d:
            return [nn.MaxPool2d(2, ceil_mode=True) for _ in range(5)]
        return [nn.MaxPool3d((1, 2, 2)), *(_C3dPool(padding) for padding in (0, 0, 0, 1))]

    def forward(self, cues: Mapping[str, Tensor]) -> Tensor:
        x = (cues[self.cue] - self.scale[0]) / self.scale[1]
        if not self.is_2d:
            # A clip of more than 16 frames leaves several time steps, which are averaged.
            return self.dense(self.convolutions(x).mean(2).flatten(1))
        snippets = x.unfold(2, SNIPPET_FRAMES, SNIPPET_FRAMES)[..., : self.stacked_image_count]
        images = snippets.permute(0, 2, 5, 1, 3, 4).flatten(2, 3).flatten(0, 1)
        features = self.dense(self.convolutions(images).flatten(1))
        return features.unflatten(0, (len(x), -1)).mean(1)  # TSN's segmental consensus


class _C3dPool(nn.Module):
    """C3D's 2x2x2 pooling, which skips the time axis once its length is 1."""

    def __init__(self, padding: int) -> None:
        super().__init__()
        self.padding = (0, padding, padding)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.max_pool3d(x, (min(x.shape[2], 2), 2, 2), padding=self.padding)


def build_full_frame_chain(class_count: int, options: NetworkOptions) -> Chain:
    """Return the untrained chain of figure 4, where Net_s is the layers after the fusion."""

    def build_link(streams: Sequence[Stream], prediction_widths: Sequence[int]) -> nn.Sequential:
        width = sum(stream.width for stream in streams) + sum(prediction_widths)
        layers = nn.Sequential()
        if options.fuse_at == "fc6":
            layers.append(_build_dense("fc7", width, streams[0].width, options.width))
            width = streams[0].width
        layers.add_module("fc8", fc8 := nn.Linear(width, class_count))
        nn.init.normal_(fc8.weight, std=0.01)
        return layers

    streams = [FullFrameStream(cue, options) for cue in options.streams]
    return Chain(streams, class_count, build_link, options.fusion)


@torch.no_grad()
def load_pretrained_streams(chain: Chain, path: Path) -> None:
    """Initialise every stream, up to FC7, from the same checkpoint.

    An FC7 after the fusion gets the checkpoint's weights for its own stream's features, and zeros
    for the rest of h_s.

    Raises:
        ModelError: The file is not a plain checkpoint, or a layer has another shape.
    """
    pretrained_layers = read_layers(path)
    for stream_index, stream in enumerate(chain.streams):
        assert isinstance(stream, FullFrameStream)
        stream.scale.copy_(torch.tensor(_IMAGENET_SCALE if stream.is_2d else _SPORTS_SCALE))
        layers, image_count = get_weighted_layers(stream), stream.stacked_image_count
        input_layers = pretrained_layers[:1]
        if image_count > 1 and input_layers and input_layers[0].weight.ndim == 4:
            stacked_weight = input_layers[0].weight.repeat(1, image_count, 1, 1) / image_count
            input_layers = [input_layers[0]._replace(weight=stacked_weight)]
        fc7 = layers.setdefault("fc7", nn.Linear(stream.width, stream.width))
        copy_layers(path, input_layers + pretrained_layers[1:], layers)

        link = chain.nets[stream_index if chain.is_chained else 0]
        link_fc7 = get_weighted_layers(link).get("fc7")
        if isinstance(link_fc7, nn.Linear) and isinstance(fc7, nn.Linear):
            if chain.is_chained or stream_index == 0:
                link_fc7.weight.zero_()
                link_fc7.bias.copy_(fc7.bias)
            start = chain.get_feature_offset(stream_index)
            fraction = 1 if chain.is_chained else 1 / len(chain.streams)
            link_fc7.weight[:, start : start + stream.width] = fraction * fc7.weight
