"""The chained multi-stream network of Zolfaghari et al. (2017), over any streams."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Stream(nn.Module):
    """Maps one cue of a batch of clips to `width` non-negative features."""

    width: int


#: Builds Net_s from streams 1 to s and the width of the predictions that follow each in h_s.
LinkBuilder = Callable[[Sequence[Stream], Sequence[int]], nn.Module]


class Chain(nn.Module):
    """Streams, and the links that classify their features.

    Args:
        streams: The streams in chain order.
        class_count: The number of logits of each link.
        build_link: Builds one link.
        fusion: "chain" for one link per stream, or the baseline with one link for all streams.
        residual_weight: The fraction of the previous link's logits that each link adds to its own.
    """

    def __init__(
        self,
        streams: Sequence[Stream],
        class_count: int,
        build_link: LinkBuilder,
        fusion: Literal["chain", "concatenation"],
        residual_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.class_count, self.residual_weight = class_count, residual_weight
        self.is_chained = fusion == "chain"
        self.streams = nn.ModuleList(streams)
        self._stream_widths = [stream.width for stream in streams]
        self._prediction_widths = [s * class_count * self.is_chained for s in range(len(streams))]
        self.feature_width = sum(self._stream_widths)
        stream_counts = range(1, len(streams) + 1) if self.is_chained else [len(streams)]
        self.nets = nn.ModuleList(
            build_link(streams[:s], self._prediction_widths[:s]) for s in stream_counts
        )

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    def get_feature_offset(self, stream_index: int) -> int:
        """Return the column of the hidden state at which a stream's features start."""
        return sum(self._stream_widths[:stream_index] + self._prediction_widths[:stream_index])

    def forward(self, clips: Any) -> list[Tensor]:
        """Return the logits (B, class_count) of each link."""
        return self.classify_features(self.extract_features(clips))

    def extract_features(self, clips: Any) -> Tensor:
        """Return the concatenated features of all streams, (B, feature_width)."""
        return torch.cat([stream(clips) for stream in self.streams], 1)

    def classify_features(self, features: Tensor) -> list[Tensor]:
        """Equations 3 and 4: P(Y_s | X, Y_<s) = softmax(Net_s(h_s)), as logits for each s."""
        if not self.is_chained:
            return [self.nets[0](features)]
        hidden, *later_features = features.split(self._stream_widths, 1)
        logits = [self.nets[0](hidden.contiguous())]
        for link_index, stream_features in enumerate(later_features, 1):
            hidden = hidden_state(hidden, stream_features, logits)
            logits.append(self.nets[link_index](hidden) + self.residual_weight * logits[-1])
        return logits


def hidden_state(previous: Tensor, features: Tensor, logits: Sequence[Tensor]) -> Tensor:
    """Equation 2: h_s = f([h_s-1, 3DCNN(X_s), (Y_1, ..., Y_s-1)]), where f is a ReLU."""
    return F.relu(torch.cat([previous, features, *(scores.softmax(1) for scores in logits)], 1))


def chain_loss(logits: Sequence[Tensor], labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """The negative logarithm of equation 1: the sum of each link's cross-entropy."""
    losses = [F.cross_entropy(scores, labels, label_smoothing=smoothing) for scores in logits]
    return torch.stack(losses).sum()
