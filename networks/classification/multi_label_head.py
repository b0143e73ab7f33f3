"""The chain of the model `everyday`: pose and RGB, then flow, with calibrated scores.

A person has one of `POSTURE_LABELS` or none, and any of the other labels. The logits' columns are
the labels, then "another posture", then "a person", which scales every score.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, softmax
from torch import Tensor, nn

from tubeflow.networks.classification.embedding_layout import (
    APPEARANCE_WIDTH,
    HORIZONTAL_VELOCITY_COUNT,
    average_over_time,
)

POSTURE_LABELS = ("stand", "sit", "lie", "walk", "run", "jump", "bend", "fall", "ride_bike")
#: An embedding is a motion descriptor, a pose descriptor and an image embedding.
MOTION_WIDTH, POSE_WIDTH = 38, 34
#: The pose descriptor starts with the box's shape and the area of each body part. They tell the
#: flow link how much of the body the box, which is the unit of length, covers.
OUTLINE_WIDTH = 10
#: The ranges of time around a window, in seconds, over which the flow link averages its inputs.
CONTEXTS_S = ((0.0, 0.0), (-0.6, 0.6), (-1.2, -0.2), (0.2, 1.2))
_HIDDEN_WIDTH = 96
_ENSEMBLE_SIZE = 4


class Standardizer(nn.Module):
    """Gives each feature zero mean and unit variance."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def fit_statistics(self, samples: Tensor) -> None:
        """Measure the features on samples (N, width)."""
        self.mean, self.std = samples.mean(0), samples.std(0) + 1e-3

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class ImageLink(nn.Module):
    """Logits from the pose and RGB streams, which a still image has too."""

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.standardizer = Standardizer(POSE_WIDTH + APPEARANCE_WIDTH)
        self.pose = nn.Sequential(
            nn.Linear(POSE_WIDTH, 48), nn.GELU(), nn.Dropout(0.2), nn.Linear(48, column_count)
        )
        self.rgb = nn.Linear(APPEARANCE_WIDTH, column_count)

    def forward(self, features: Tensor) -> Tensor:
        pose, rgb = self.standardizer(features).split([POSE_WIDTH, APPEARANCE_WIDTH], 1)
        return self.pose(pose) + self.rgb(rgb)


class FlowLink(nn.Module):
    """Corrects the image link's logits, from motion and from how those logits change over time."""

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self.column_count = column_count
        width = len(CONTEXTS_S) * (MOTION_WIDTH + OUTLINE_WIDTH + column_count)
        self.standardizer = Standardizer(width)
        self.members = nn.ModuleList(
            nn.Sequential(
                nn.Dropout(0.1), nn.Linear(width, _HIDDEN_WIDTH), nn.GELU(), nn.Dropout(0.3),
                nn.Linear(_HIDDEN_WIDTH, column_count),
            )
            for _ in range(_ENSEMBLE_SIZE)
        )  # fmt: skip

    def forward(self, contexts: Tensor, image_logits: Tensor) -> Tensor:
        """Return each member's logits, (members, N, column_count)."""
        x = self.standardizer(contexts)
        return torch.stack([member(x) for member in self.members]) + image_logits


class MultiLabelHead(nn.Module):
    """An `ActionScorer` of `labels`."""

    calibration: Tensor

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__()
        column_count = len(labels) + 2
        self.is_posture = np.array([label in POSTURE_LABELS for label in labels] + [True, False])
        self.image_link, self.flow_link = ImageLink(column_count), FlowLink(column_count)
        # A slope and an intercept for each label's log odds.
        self.register_buffer("calibration", torch.tensor([[1.0], [0.0]]).repeat(1, len(labels)))

    @torch.inference_mode()
    def compute_logits(
        self, embeddings: NDArray[np.float32], times_s: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Return the last link's logits (N, label_count + 2)."""
        image_logits = self.image_link(torch.tensor(embeddings[:, MOTION_WIDTH:])).numpy()
        inputs = map(torch.from_numpy, self.build_contexts(embeddings, image_logits, times_s))
        return self.flow_link(*inputs).mean(0).numpy()

    def build_contexts(
        self, embeddings: NDArray[np.float32], image_logits: NDArray, times_s: NDArray[np.float64]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the two inputs of the flow link for the windows of one track."""
        rows = np.hstack(
            [embeddings[:, : MOTION_WIDTH + OUTLINE_WIDTH], self.normalize_logits(image_logits)]
        )
        contexts = [average_over_time(rows, times_s, *bounds) for bounds in CONTEXTS_S]
        for context in contexts:
            context[:, :HORIZONTAL_VELOCITY_COUNT] = abs(context[:, :HORIZONTAL_VELOCITY_COUNT])
            context[:, :MOTION_WIDTH] = np.arcsinh(4 * context[:, :MOTION_WIDTH])
        return np.hstack(contexts), average_over_time(image_logits, times_s, *CONTEXTS_S[1])

    def compute_probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return each label's calibrated probability. The postures' sum to at most 1."""
        probabilities = self.normalize_logits(logits)
        scores = (probabilities[:, :-2] * probabilities[:, -1:]).clip(1e-6, 1 - 1e-6)
        slopes, intercepts = self.calibration.numpy()
        scores = expit(slopes * np.log(scores / (1 - scores)) + intercepts)
        is_posture = self.is_posture[:-2]
        scores[:, is_posture] /= np.maximum(scores[:, is_posture].sum(1, keepdims=True), 1)
        return scores

    def normalize_logits(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return each column's probability before calibration."""
        probabilities = expit(logits)
        probabilities[:, self.is_posture] = softmax(logits[:, self.is_posture], 1)
        return probabilities
