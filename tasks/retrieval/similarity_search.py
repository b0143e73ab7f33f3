"""Exact search of a store's embeddings, by text or by example."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tubeflow.errors import ConfigurationError
from tubeflow.networks.backbones.weight_files import (
    XCLIP_TOKENIZER,
    XCLIP_WEIGHTS,
    fetch_backbone_files,
)
from tubeflow.networks.backbones.xclip_text import XClipTextEncoder
from tubeflow.networks.classification.embedding_layout import (
    APPEARANCE_WIDTH,
    DETECTOR_SCORE_COUNT,
)
from tubeflow.networks.classification.few_shot_head import CONTEXT_S
from tubeflow.networks.classification.text_scoring import compute_query_weights
from tubeflow.networks.training.few_shot_training import FeatureSpace
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store import Store
from tubeflow.storage.store.track_tables import Embeddings
from tubeflow.tasks.retrieval.collection import Collection, convert_to_float32
from tubeflow.tasks.retrieval.examples import (
    Example,
    find_candidates,
    parse_time,
    resolve_video_name,
)
from tubeflow.tasks.retrieval.ranking import Match, ScoredWindows, rank_matches

#: Maps stored embeddings (N, E) to log odds (N,).
type WindowScorer = Callable[[NDArray[np.float16]], NDArray[np.floating]]

MAX_LIMIT = 100_000
# The float32 copy of this many embeddings stays in the processor's cache.
_CHUNK_SIZE = 256
_MAX_THREAD_COUNT = 4
# The similarity to an example, in deviations from the store's median, that has the score 0.5.
_SIMILARITY_MIDPOINT = 3.0
_COLUMN_TYPES = {
    "video": "str", "actor_id": "int32", "start_s": "float64", "stop_s": "float64",
    "score": "float64", "start_frame": "int32", "stop_frame": "int32",
}  # fmt: skip


def search_tracks(
    store: Store | Location | str,
    text: str | None = None,
    *,
    like: str | Path | None = None,
    at: str | float | None = None,
    actor_id: int | None = None,
    limit: int = 20,
) -> pd.DataFrame:
    """Find the people and time ranges that best match a description or an example.

    Only the store's tables are read. The number of videos without embeddings is logged.

    Args:
        store: The store, or its location.
        text: A description of the action, in English.
        like: Instead of `text`, the name or path of a stored video that shows the action.
        at: The time of the action in `like`: seconds, or text such as "1:15".
        actor_id: The person in `like`. By default the most prominent one at that time.
        limit: The maximum number of rows.

    Returns:
        The columns video, actor_id, start_s, stop_s, score, start_frame and stop_frame, best
        first. Scores lie between 0 and 1, and rank the rows of one query. The range of the example
        itself is omitted.

    Raises:
        ConfigurationError: An argument is invalid, or `like` is not in the store.
        DatasetError: Nobody, or not `actor_id`, is tracked at `at`.
        StoreError: There is no store, or it has no embeddings.
        ModelError: The store's model or the text encoder cannot be loaded.
    """
    if not 1 <= limit <= MAX_LIMIT:
        raise ConfigurationError(f"--limit must be from 1 to {MAX_LIMIT:,}; got {limit}.")
    is_text_query = bool(text and text.strip()) and (like, at, actor_id) == (None, None, None)
    if not is_text_query and (text is not None or like is None or at is None):
        raise ConfigurationError(
            "Give either a description of the action, or --like VIDEO --at TIME [--actor ID]."
        )
    time_s = 0.0 if at is None else parse_time(at)
    collection = Collection.select_records(store if isinstance(store, Store) else Store(store))
    if text:
        matches = find_matches(collection, load_text_scorers([text])[0], limit)
    else:
        matches = _search_by_example(collection, str(like), time_s, actor_id, limit)
    return pd.DataFrame(matches, columns=Match._fields).astype(_COLUMN_TYPES)


def load_query_weights(texts: Sequence[str]) -> tuple[NDArray[np.float32], float]:
    """Load the text encoder, and return the result of `compute_query_weights`."""
    encoder = XClipTextEncoder(fetch_backbone_files([XCLIP_WEIGHTS, XCLIP_TOKENIZER]))
    return compute_query_weights(encoder, texts)


def load_text_scorers(texts: Sequence[str]) -> list[WindowScorer]:
    """Return a scorer for each description."""
    weights, bias = load_query_weights(texts)

    def bind_weights(row: NDArray[np.float32]) -> WindowScorer:
        return lambda vectors: convert_to_float32(vectors)[:, -APPEARANCE_WIDTH:] @ row + bias

    return list(map(bind_weights, weights))


def find_matches(collection: Collection, score_windows: WindowScorer, limit: int) -> list[Match]:
    """Score every window of the collection, and return the best ranges."""

    def score_block(videos: NDArray[np.object_], block: Embeddings) -> ScoredWindows:
        chunks = np.split(block.vectors, range(_CHUNK_SIZE, len(block), _CHUNK_SIZE))
        logits = np.concatenate([*map(score_windows, chunks)])
        # A doubtful detection, such as a poster or a shadow, is an unlikely actor.
        logits += np.log(block.vectors[:, DETECTOR_SCORE_COUNT - 1].astype("f4").clip(0.1, 1))
        return ScoredWindows(
            videos, block.actor_ids, block.start_frames, block.stop_frames, block.start_s,
            block.stop_s, logits,
        )  # fmt: skip

    def score_blocks() -> Iterator[ScoredWindows]:
        thread_count = min(os.cpu_count() or 1, _MAX_THREAD_COUNT)
        with ThreadPoolExecutor(thread_count) as executor:
            futures: deque[Future[ScoredWindows]] = deque()
            for videos, block in collection.scan_embeddings():
                futures.append(executor.submit(score_block, videos, block))
                if len(futures) > thread_count:
                    yield futures.popleft().result()
            yield from (future.result() for future in futures)

    return rank_matches(score_blocks(), limit)


def _search_by_example(
    collection: Collection, name: str, time_s: float, actor_id: int | None, limit: int
) -> list[Match]:
    video = resolve_video_name(collection, name)
    start_s, stop_s = max(time_s - CONTEXT_S, 0), time_s + CONTEXT_S
    example = Example(video, start_s, stop_s, "", f"--at {time_s:g}", actor_id)
    person = find_candidates(collection, [example])[0]
    space = FeatureSpace(collection.sample_windows().features, person.features[None])
    weights, bias = space.fit_similarity()

    def score_windows(vectors: NDArray[np.float16]) -> NDArray[np.floating]:
        return collection.compute_features(vectors) @ weights + (bias - _SIMILARITY_MIDPOINT)

    return [
        match
        for match in find_matches(collection, score_windows, limit + 1)
        if (match.video, match.actor_id) != (video, person.actor_id)
        or not (match.start_s < stop_s and start_s < match.stop_s)
    ][:limit]
