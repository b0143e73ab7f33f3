"""The interfaces between the pipeline and the networks, and their argument types.

Importing this module does not load torch. Images are RGB uint8 arrays (H, W, 3), and boxes are
(x1, y1, x2, y2) in pixels of the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

#: Image pixels per cell of `DensePredictions`.
CELL_STRIDE = 8


@dataclass(frozen=True)
class KeyFrameBatch:
    """Key frames of equal size, with the backbone features that several networks share."""

    images: Sequence[NDArray[np.uint8]]
    #: The camera-compensated flow around each key frame, (H / 4, W / 4, 32).
    motions: Sequence[NDArray[np.int8]] | None = None
    #: A directory in which backbone features persist between runs.
    cache_directory: Path | None = None
    #: The (width, height) that part maps and person boxes are scaled to, if not the images'.
    output_size: tuple[int, int] | None = None
    #: Intermediate results by name, stored by the first network that computes them.
    shared_features: dict[str, Any] = field(default_factory=dict)


class PersonBoxes(NamedTuple):
    """A person detector's candidates on one key frame, before any suppression."""

    #: (N, 4).
    boxes: NDArray[np.float32]
    #: (N,): the probability that each box is a person.
    scores: NDArray[np.float32]
    #: (N, C): the input of the box head.
    embeddings: NDArray[np.float32]
    #: (N, 4): moves each box to the training set's box convention, if the model has a box head.
    offsets: NDArray[np.float32] | None = None


class DensePredictions[Array](NamedTuple):
    """An actor detector's output per cell, as arrays or tensors, optionally batched.

    The first axis is the output: appearance, then motion if it was computed.
    """

    #: (outputs, H, W): the probability that an actor is centred on the cell.
    scores: Array
    #: (outputs, H, W, 4).
    boxes: Array
    #: (outputs, H, W, 4): the expected error of each edge, relative to the box's width or height.
    spreads: Array


class KeyFrameOutputs(NamedTuple):
    """The part map (H, W) of one key frame, and the outputs of the detectors that ran on it."""

    parts: NDArray[np.uint8]
    person_boxes: PersonBoxes | None
    dense_predictions: DensePredictions[NDArray[np.float32]] | None


class PersonClip[Array](NamedTuple):
    """One person during one window, as arrays or tensors, optionally batched.

    The field names are the tensor keys of the training cache.
    """

    #: uint8 (16, 40, 40): the part map, masked to the person's box.
    parts: Array
    #: uint8 (16, 40, 40, 3): the flow image.
    flow: Array
    #: (2, C): the mean of the image embeddings over the key frames, and last minus first.
    appearance: Array
    #: (OUTLINE_WIDTH,): the confidence, size and change of shape of the person's box.
    outline: Array
    #: (TRAVEL_WIDTH,): flow statistics of the whole body, the trunk and the limbs.
    travel: Array


class FullFrameClip(NamedTuple):
    """The whole image during one window."""

    #: (T, H, W, 7): RGB, the flow image and the part map.
    frames: NDArray[np.uint8]
    #: 1 for the centre crop, or 10 for the centre, the corners and their mirror images.
    crop_count: int


class PartSegmenter(Protocol):
    """Labels the body part of every pixel."""

    def segment_parts(self, batch: KeyFrameBatch) -> NDArray[np.uint8]:
        """Return part maps (B, H, W) of indices into `PART_NAMES`."""


class PersonDetector(Protocol):
    """Detects people, whatever their action."""

    def detect_people(self, batch: KeyFrameBatch) -> list[PersonBoxes]:
        """Return the candidates of each key frame."""


class ActorDetector(Protocol):
    """Detects the people who perform one of the model's trained actions."""

    def detect_actors(self, batch: KeyFrameBatch) -> list[DensePredictions[NDArray[np.float32]]]:
        """Return the predictions of each key frame, with a motion output given `batch.motions`."""


class ImageEncoder(Protocol):
    """Embeds single images."""

    def encode_images(self, images: Sequence[NDArray[np.uint8]]) -> NDArray[np.float32]:
        """Return embeddings (N, C) of images of any sizes."""


class TextEncoder(Protocol):
    """Embeds action labels in a space that image embeddings can be projected into."""

    #: (D, C): the linear map from an `ImageEncoder`'s embeddings to the text space.
    image_projection: NDArray[np.float32]

    def encode_text(self, labels: Sequence[str]) -> NDArray[np.float32]:
        """Return unit vectors (N, D)."""


class FeatureExtractor[Clip](Protocol):
    """Embeds windows. Its output does not depend on the labels of a run."""

    def extract_embeddings(self, clips: Sequence[Clip]) -> NDArray[np.float32]:
        """Return embeddings (N, E) of at least one clip."""


class ActionScorer(Protocol):
    """Scores labels from a `FeatureExtractor`'s embeddings alone.

    Scoring has two steps because callers average the logits of overlapping windows.
    """

    def compute_logits(
        self, embeddings: NDArray[np.float32], times_s: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Return logits (N, K) for one track's embeddings (N, E), centred at increasing times."""

    def compute_probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the probability of each label, (N, label_count), from logits (N, K)."""
