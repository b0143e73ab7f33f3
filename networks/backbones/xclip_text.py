"""X-CLIP's text encoder, which embeds action labels beside the image embeddings.

It runs in NumPy, because importing torch takes longer than a whole search.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from scipy.special import softmax
from tokenizers import Tokenizer, Truncation

from tubeflow.networks.backbones.weight_files import XCLIP_TOKENIZER, XCLIP_WEIGHTS

if TYPE_CHECKING:
    from torch import Tensor

type Floats = NDArray[np.float32]

#: The factor from a cosine similarity to a logit, as X-CLIP was trained.
LOGIT_SCALE = 100
_LAYER_COUNT = 12
_HEAD_COUNT = 8
_MAX_TOKEN_COUNT = 77
_SENTENCE_BATCH_SIZE = 128
_TEMPLATES = ("{}", "a person {}", "a video of someone {}")


def format_label_as_text(label: str) -> str:
    """Convert a label such as `kick_ball` or `SalsaSpin` to lowercase words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", label).lower()


class XClipTextEncoder:
    """The text encoder, and the map from appearance into its space."""

    def __init__(self, backbones: Mapping[str, Path]) -> None:
        with safe_open(backbones[XCLIP_WEIGHTS], "np") as file:
            names = file.keys()
            self._weights: dict[str, Floats] = {
                name: file.get_tensor(name) for name in names if name.startswith("text_")
            }
            self.image_projection: Floats = file.get_tensor("visual_projection.weight")
        tokenizer = Tokenizer.from_file(str(backbones[XCLIP_TOKENIZER]))
        tokenizer.truncation = Truncation(_MAX_TOKEN_COUNT)
        self._tokenizer = tokenizer.compile()

    def encode_text(self, labels: Sequence[str]) -> Floats:
        """Return a unit embedding (N, 512) per label, averaged over the prompt templates."""
        texts = [form.format(format_label_as_text(x)) for x in labels for form in _TEMPLATES]
        rows = np.vstack([*map(self._encode_sentences, batched(texts, _SENTENCE_BATCH_SIZE))])
        return _normalize_rows(rows.reshape(len(labels), len(_TEMPLATES), -1).sum(1))

    def compute_linear_head(self, labels: Sequence[str], appearance: "Tensor") -> "Tensor":
        """Weights (N, APPEARANCE_WIDTH) that give about the labels' logits, less their mean, from
        standardised samples of `appearance`."""
        projection = appearance.new_tensor(self.image_projection)
        length = (appearance @ projection.T).norm(dim=1).mean()
        weights = appearance.new_tensor(self.encode_text(labels)) @ projection
        return LOGIT_SCALE / length * (weights - weights.mean(0)) * appearance.std(0, correction=0)

    def _encode_sentences(self, texts: Sequence[str]) -> Floats:
        tokens = [self._tokenizer.encode(text).ids for text in texts]
        lengths = np.array([len(row) for row in tokens])
        # The sentences' tokens are consecutive rows. Only attention pads them.
        is_token = np.arange(lengths.max()) < lengths[:, None]
        embedding = "text_model.embeddings.{}_embedding.weight".format
        x = self._weights[embedding("token")][np.concatenate(tokens)]
        x += self._weights[embedding("position")][is_token.nonzero()[1]]
        for layer in range(_LAYER_COUNT):
            name = f"text_model.encoder.layers.{layer}"
            y = self._apply_layer_norm(f"{name}.layer_norm1", x)
            x += self._apply_causal_attention(f"{name}.self_attn", y, is_token)
            y = self._apply_layer_norm(f"{name}.layer_norm2", x)
            y = self._apply_linear(f"{name}.mlp.fc1", y)
            x += self._apply_linear(f"{name}.mlp.fc2", y * (1 + np.tanh(1.702 / 2 * y)) / 2)
        last = self._apply_layer_norm("text_model.final_layer_norm", x[lengths.cumsum() - 1])
        return _normalize_rows(last @ self._weights["text_projection.weight"].T)

    def _apply_causal_attention(self, name: str, x: Floats, is_token: NDArray[np.bool_]) -> Floats:
        head_shape = _HEAD_COUNT, x.shape[1] // _HEAD_COUNT
        padded = np.zeros((3, *is_token.shape, *head_shape), np.float32)
        for rows, role in zip(padded, "qkv", strict=True):
            rows[is_token] = self._apply_linear(f"{name}.{role}_proj", x).reshape(-1, *head_shape)
        queries, keys, values = padded.swapaxes(2, 3)
        logits = queries @ keys.mT / head_shape[1] ** 0.5
        weights = softmax(np.where(np.tri(is_token.shape[1], dtype=bool), logits, -np.inf), -1)
        attended = (weights @ values).swapaxes(1, 2)[is_token]
        return self._apply_linear(f"{name}.out_proj", attended.reshape(x.shape))

    def _apply_linear(self, name: str, x: Floats) -> Floats:
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _apply_layer_norm(self, name: str, x: Floats) -> Floats:
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]


def _normalize_rows(rows: Floats) -> Floats:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
