"""`ActionScorer`s of labels in words, from the image embedding that ends each window's vector."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logsumexp, softmax

from tubeflow.networks.backbones.xclip_text import LOGIT_SCALE
from tubeflow.networks.protocols import TextEncoder

# A label fits a person only if it fits better than these. Its own synonyms are left out.
_COMMON_ACTIONS = (
    "standing still", "sitting", "lying down", "talking", "watching", "walking", "running",
    "eating", "drinking", "cooking", "reading", "using a phone", "working at a desk", "driving",
    "dancing", "exercising", "playing a ball game", "playing an instrument", "doing water sports",
    "doing winter sports", "using a tool", "cleaning", "getting dressed", "fighting", "riding",
    "playing with an animal", "putting on makeup", "aiming a weapon",
)  # fmt: skip
_SYNONYM_SIMILARITY = 0.9
# The logit that a trained label, of which there are examples, gets above one known by name alone.
_TRAINED_LABEL_BONUS = 4.0
# The slope and the midpoint of an independent label's score, over its lead on the common actions:
# a logistic regression on 998 images of the 40 actions of Stanford 40.
_MARGIN_SLOPE = 0.72
_MARGIN_MIDPOINT = 2.6
# The slope and the intercept of the log odds of a search, over the similarity before normalisation.
_QUERY_SLOPE = 8.0
_QUERY_INTERCEPT = -5.2


def compute_query_weights(
    encoder: TextEncoder, queries: Sequence[str]
) -> tuple[NDArray[np.float32], float]:
    """Return linear weights (N, APPEARANCE_WIDTH) and a bias that give each query's log odds.

    A query is compared with the mean of the common actions, so a window costs one dot product.
    """
    texts, common = np.split(encoder.encode_text([*queries, *_COMMON_ACTIONS]), [len(queries)])
    return _QUERY_SLOPE * (texts - common.mean(0)) @ encoder.image_projection, _QUERY_INTERCEPT


class _TextSimilarity:
    """Holds the unit embeddings of the labels and of the common actions."""

    def __init__(self, encoder: TextEncoder, labels: Sequence[str]) -> None:
        self._projection = encoder.image_projection
        self._labels = encoder.encode_text(labels)
        self._common_actions = encoder.encode_text(_COMMON_ACTIONS)
        self._is_synonym = self._labels @ self._common_actions.T >= _SYNONYM_SIMILARITY

    def compute_logits(
        self, embeddings: NDArray[np.float32], times_s: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Return the scaled cosine similarity to each label and to each common action."""
        images = embeddings[:, -self._projection.shape[1] :] @ self._projection.T
        images *= LOGIT_SCALE / np.linalg.norm(images, axis=1, keepdims=True)
        return images @ np.concatenate([self._labels, self._common_actions]).T


class CompetingTextScorer(_TextSimilarity):
    """Scores `text_labels` against each other, the common actions and `trained_labels`."""

    def __init__(
        self, encoder: TextEncoder, text_labels: Sequence[str], trained_labels: Sequence[str]
    ) -> None:
        super().__init__(encoder, [*text_labels, *trained_labels])
        self._split_indices = [len(text_labels), len(self._labels)]
        self._common_actions = self._common_actions[~self._is_synonym[: len(text_labels)].any(0)]

    def compute_probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the text labels' part of a softmax over all of those."""
        text, trained, common = np.split(logits, self._split_indices, 1)
        others = np.column_stack([trained + _TRAINED_LABEL_BONUS, common.max(1, initial=0)])
        return softmax(np.column_stack([text, logsumexp(others, 1)]), 1)[:, :-1]


class IndependentTextScorer(_TextSimilarity):
    """Scores each label against the common actions alone, so that no label affects another."""

    def compute_margins(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return each label's logit less the soft maximum of its rivals', (N, label_count)."""
        text, common = np.split(logits, [len(self._labels)], 1)
        peaks = common.max(1, keepdims=True)
        return text - peaks - np.log(np.exp(common - peaks) @ ~self._is_synonym.T + 1e-12)

    def compute_probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return each label's calibrated probability."""
        return expit(_MARGIN_SLOPE * (self.compute_margins(logits) - _MARGIN_MIDPOINT))
