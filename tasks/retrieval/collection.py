"""The comparable embeddings of a store, and samples of them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tubeflow.errors import StoreError
from tubeflow.networks.classification.embedding_layout import (
    DETECTOR_SCORE_COUNT,
    average_over_time,
)
from tubeflow.networks.classification.few_shot_head import CONTEXT_S, compress_features
from tubeflow.storage.store import Store
from tubeflow.storage.store.queries import select_videos
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.store.track_tables import Embeddings
from tubeflow.tasks.config.run_config import RunConfig

logger = logging.getLogger(__name__)

#: The maximum number of windows in a background sample.
SAMPLE_SIZE = 4096
# The sample comes from at most this many videos, so its cost does not grow with their number.
_SAMPLED_VIDEO_COUNT = 512
# Exceeds the duration of any video, and so separates tracks on one time axis.
_TRACK_SPACING_S = 1e6
_BACKFILL_HINT = "Run `tubeflow reprocess --replace` to compute them."


class WindowSample(NamedTuple):
    """Random windows of a store, with their features averaged over `CONTEXT_S`."""

    videos: NDArray[np.object_]
    actor_ids: NDArray[np.int32]
    times_s: NDArray[np.float64]
    features: NDArray[np.float32]


@dataclass(frozen=True)
class Collection:
    """The videos of a store whose embeddings are those of its current model and settings."""

    store: Store
    config: RunConfig
    records: dict[str, VideoRecord]

    @classmethod
    def select_records(cls, store: Store) -> Self:
        """Select the videos with current embeddings, and log how many have none.

        Raises:
            StoreError: No video has embeddings that include an image embedding.
            ModelError: The store's model cannot be read.
        """
        finished, config = select_videos(store), RunConfig.load_saved(store)
        if "text_labels" not in config.architecture.capabilities:
            raise StoreError(
                f"The model {config.card.name} (network.net={config.card.network.net}) has no "
                "image embeddings. Use a store of a shipped model."
            )
        records = {x.video: x for x in finished if config.has_current_tracks(x)}
        if not records:
            raise StoreError(f"No video in the store {store.root} has embeddings. {_BACKFILL_HINT}")
        if missing_count := len(finished) - len(records):
            logger.warning(
                "Skipping %s of %s videos, which have no current embeddings. %s",
                f"{missing_count:,}", f"{len(finished):,}", _BACKFILL_HINT,
            )  # fmt: skip
        return cls(store, config, records)

    def scan_embeddings(self) -> Iterator[tuple[NDArray[np.object_], Embeddings]]:
        """Yield every window, as `Store.scan_embeddings` does."""
        return self.store.scan_embeddings(self.records.values())

    def compute_features(self, vectors: NDArray[np.float16]) -> NDArray[np.float32]:
        """Convert stored embeddings to the input of a few-shot head's weights."""
        features = convert_to_float32(vectors)[:, DETECTOR_SCORE_COUNT:]
        return compress_features(features, self.config.architecture.mirrored_feature_count)

    def sample_windows(self) -> WindowSample:
        """Draw a reproducible sample of up to `SAMPLE_SIZE` windows, in bounded memory.

        Raises:
            StoreError: The store has no window, or a file is corrupt.
        """
        random = np.random.default_rng(0)
        records = [record for record in self.records.values() if record.embeddings_file]
        if not records:
            raise StoreError(f"No person was found in the store {self.store.root}.")
        records = [records[x] for x in random.permutation(len(records))[:_SAMPLED_VIDEO_COUNT]]
        parts: list[tuple[NDArray, ...]] = []
        max_key = 1.0
        for videos, block in self.store.scan_embeddings(records):
            keys = random.random(len(block))
            rows = np.flatnonzero(keys <= max_key)
            times_s = (block.start_s + block.stop_s) / 2
            axis = build_time_axis(find_track_starts(videos, block.actor_ids), times_s)
            is_needed = average_over_time(keys[:, None] <= max_key, axis, -CONTEXT_S, CONTEXT_S)
            needed = np.flatnonzero(is_needed)
            features = self.compute_features(block.vectors[needed])
            features = average_over_time(features, axis[needed], -CONTEXT_S, CONTEXT_S)
            columns = [column[rows] for column in (keys, videos, block.actor_ids, times_s)]
            parts.append((*columns, features[np.searchsorted(needed, rows)]))
            keys, *columns = map(np.concatenate, zip(*parts, strict=True))
            if len(keys) > SAMPLE_SIZE:
                max_key = np.partition(keys, SAMPLE_SIZE - 1)[SAMPLE_SIZE - 1]
            parts = [tuple(column[keys <= max_key] for column in (keys, *columns))]
        return WindowSample(*parts[0][1:])


def convert_to_float32(vectors: NDArray[np.float16]) -> NDArray[np.float32]:
    """Convert finite values exactly. Shifting their bits is four times as fast as `astype`."""
    bits = vectors.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000  # The copies of the sign bit.
    values = bits.view(np.float32)
    values *= np.float32(2.0**112)  # The difference between the exponents' biases.
    return values


def find_track_starts(videos: NDArray[np.object_], actor_ids: NDArray) -> NDArray[np.bool_]:
    """Return whether each window is the first of its track among these rows."""
    return np.append(True, (videos[1:] != videos[:-1]) | (actor_ids[1:] != actor_ids[:-1]))


def build_time_axis(is_track_start: NDArray[np.bool_], times_s: NDArray) -> NDArray[np.float64]:
    """Return increasing times on which `average_over_time` never mixes two tracks."""
    return times_s + _TRACK_SPACING_S * is_track_start.cumsum()
