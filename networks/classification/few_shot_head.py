"""Linear scorers of labels that were added to a model. Importing this does not load torch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from tubeflow.networks.classification.embedding_layout import APPEARANCE_WIDTH, average_over_time
from tubeflow.networks.protocols import ActionScorer

type Floats = NDArray[np.float32]

#: A window's logit is the mean over the windows whose centres are within this time of its own.
CONTEXT_S = 0.55
# Motion and pose features are linear below this magnitude, and square roots above it.
_COMPRESSION_KNEE = 0.1


def compress_features(features: Floats, mirrored_feature_count: int) -> Floats:
    """Compress the heavy tails of the features (N, E) before the image embedding, in place."""
    features[:, :mirrored_feature_count] = abs(features[:, :mirrored_feature_count])
    leading = features[:, :-APPEARANCE_WIDTH]
    leading /= np.sqrt(abs(leading) + _COMPRESSION_KNEE)
    return features


@dataclass(frozen=True, eq=False)
class FewShotHead:
    """The log odds of independent labels, linear in the output of `compress_features`."""

    #: (label_count, E).
    weights: Floats
    #: (label_count,).
    biases: Floats
    #: As in `Architecture`.
    mirrored_feature_count: int

    def compute_window_logits(self, features: Floats) -> Floats:
        """Return the logits (N, label_count) of single windows. `features` is overwritten."""
        compressed = compress_features(features, self.mirrored_feature_count)
        return compressed @ self.weights.T + self.biases


@dataclass(frozen=True)
class FinetunedScorer:
    """An `ActionScorer` of a base model's labels, followed by those of `head`."""

    base_scorer: ActionScorer
    head: FewShotHead
    #: Whether the scores of a window must sum to at most 1. The added labels take precedence.
    is_exclusive: bool

    def compute_logits(self, embeddings: Floats, times_s: NDArray[np.float64]) -> Floats:
        """Return the base scorer's logits, and then the added labels' log odds."""
        logits = self.head.compute_window_logits(embeddings.copy())
        logits = average_over_time(logits, times_s, -CONTEXT_S, CONTEXT_S)
        return np.hstack([self.base_scorer.compute_logits(embeddings, times_s), logits])

    def compute_probabilities(self, logits: Floats) -> Floats:
        """Return the probability of each label."""
        base_logits, added_logits = np.split(logits, [-len(self.head.biases)], 1)
        base, added = self.base_scorer.compute_probabilities(base_logits), expit(added_logits)
        if self.is_exclusive:
            added /= np.maximum(added.sum(1, keepdims=True), 1)
            base = base * (1 - added.sum(1, keepdims=True)).clip(0)
        return np.hstack([base, added])
