"""The three streams of the person-clip architecture, and the links of their chain."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tubeflow.networks.classification.chain import Chain, Stream
from tubeflow.networks.classification.embedding_layout import APPEARANCE_WIDTH
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.protocols import PersonClip
from tubeflow.networks.segmentation.body_parts import PART_CODES

OUTLINE_WIDTH = 13
TRAVEL_WIDTH = 24

# With a few hundred training videos, a link overfits the learned features of earlier streams.
# It therefore adds a fraction of the previous link's logits, and receives those features and
# predictions with a low gain. Fixed features keep a gain of 1.
_RESIDUAL_WEIGHT = 0.4
_EARLIER_STREAM_GAIN = 0.15


def _build_conv3d_network(channels: int, widths: tuple[int, int, int, int]) -> nn.Sequential:
    """Return a 3D network from (B, channels, 16, 32, 32) to (B, widths[-1])."""
    layers: list[nn.Module] = []
    for width, temporal_stride in zip(widths, (2, 1, 2, 2), strict=True):
        stride = (temporal_stride, 2, 2)
        layers += [nn.Conv3d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm3d(width)]
        layers.append(nn.ReLU(inplace=True))
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten())


class FixedFeatureNorm(nn.BatchNorm1d):
    """Standardises fixed features, and splits them by sign so that a ReLU preserves them.

    A low `gain` slows learning from the features, which regularises wide inputs.
    """

    def __init__(self, width: int, gain: float) -> None:
        super().__init__(width, affine=False, momentum=0.02)
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x) * self.gain
        return F.relu(torch.cat([x, -x], 1))


class PersonClipStream(Stream):
    """A stream whose first `learned_width` features are trained, and the rest fixed."""

    learned_width = 0


class PoseStream(PersonClipStream):
    """Encodes the part codes and the statistics of the person's box."""

    learned_width = 96
    width = learned_width + 2 * OUTLINE_WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.colours = nn.Embedding.from_pretrained(torch.tensor(PART_CODES))
        self.body = _build_conv3d_network(4, (16, 32, 64, self.learned_width))
        self.outline = FixedFeatureNorm(OUTLINE_WIDTH, 1.5)

    def forward(self, clips: PersonClip[Tensor]) -> Tensor:
        colours = self.colours(clips.parts.int()).permute(0, 4, 1, 2, 3)
        return torch.cat([self.body(colours), self.outline(clips.outline)], 1)


class FlowStream(PersonClipStream):
    """Encodes the flow image, compressed with asinh so that small motions contribute."""

    learned_width = 128
    width = learned_width + 2 * TRAVEL_WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.motion = _build_conv3d_network(3, (24, 48, 96, self.learned_width))
        self.travel = FixedFeatureNorm(TRAVEL_WIDTH, 1.5)

    def forward(self, clips: PersonClip[Tensor]) -> Tensor:
        planes = torch.asinh((clips.flow - 128.0) / 8).permute(0, 4, 1, 2, 3)
        return torch.cat([self.motion(planes), self.travel(clips.travel)], 1)


class RgbStream(PersonClipStream):
    """Standardises the mean and the change of the frozen image embeddings."""

    width = 4 * APPEARANCE_WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.mean = FixedFeatureNorm(APPEARANCE_WIDTH, 0.25)
        self.change = FixedFeatureNorm(APPEARANCE_WIDTH, 0.1)

    def forward(self, clips: PersonClip[Tensor]) -> Tensor:
        return self.standardize_appearance(clips.appearance)

    def standardize_appearance(self, appearance: Tensor) -> Tensor:
        """Return the stream's features for `PersonClip.appearance`."""
        mean, change = appearance.unbind(1)
        return torch.cat([self.mean(mean), self.change(change)], 1)


class Link(nn.Linear):
    """Net_s: one linear layer, which has a fixed gain on each input."""

    gains: Tensor

    def __init__(self, gains: Tensor, class_count: int) -> None:
        super().__init__(len(gains), class_count)
        self.register_buffer("gains", gains, persistent=False)
        nn.init.zeros_(self.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(F.dropout(hidden * self.gains, 0.5, self.training))


def build_person_clip_chain(action_count: int, options: NetworkOptions) -> Chain:
    """Return an untrained chain with `action_count` class_count and a last one for no action."""

    def build_link(streams: Sequence[Stream], prediction_widths: Sequence[int]) -> Link:
        gains: list[float] = []
        for stream, width in zip(streams, prediction_widths, strict=True):
            assert isinstance(stream, PersonClipStream)
            has_full_gain = stream is streams[-1] or options.fusion == "concatenation"
            gains += [1 if has_full_gain else _EARLIER_STREAM_GAIN] * stream.learned_width
            gains += [1] * (stream.width - stream.learned_width) + [_EARLIER_STREAM_GAIN] * width
        return Link(torch.tensor(gains), action_count + 1)

    stream_types = {"pose": PoseStream, "flow": FlowStream, "rgb": RgbStream}
    streams = [stream_types[name]() for name in options.streams]
    return Chain(streams, action_count + 1, build_link, options.fusion, _RESIDUAL_WEIGHT)


@torch.no_grad()
def initialize_rgb_link(chain: Chain, weights: Tensor) -> None:
    """Initialise the link of the RGB stream, if the chain has one, as a linear classifier.

    Args:
        chain: A chain from `build_person_clip_chain`.
        weights: The classifier (action_count, APPEARANCE_WIDTH) on standardised image embeddings.
    """
    for stream_index, stream in enumerate(chain.streams):
        if isinstance(stream, RgbStream):
            link = chain.nets[stream_index if chain.is_chained else 0]
            start = chain.get_feature_offset(stream_index)
            signed_weights = torch.cat([weights, -weights], 1) / stream.mean.gain
            link.get_parameter("weight")[:-1, start : start + signed_weights.shape[1]] = (
                signed_weights
            )
