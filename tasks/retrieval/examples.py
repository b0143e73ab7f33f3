"""Examples of an action, and the people in them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.storage.formats.video_names import match_videos
from tubeflow.storage.store.queries import batch_records, select_videos
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.tasks.retrieval.collection import Collection

#: Without an `actor_id`, this many of the most prominent people in a range are considered.
MAX_CANDIDATE_COUNT = 8
_TIME_PATTERN = re.compile(r"(?:(?:(\d{1,3}):)?(\d{1,4}):)?(\d{1,6}(?:[.,]\d*)?|[.,]\d+)\s*s?")


@dataclass(frozen=True)
class Example:
    """A time range of a stored video in which someone performs `label`, or nobody does."""

    video: str
    start_s: float
    stop_s: float
    label: str
    #: The origin, such as a file and row, for error messages.
    location: str
    actor_id: int | None = None
    is_accepted: bool = True


class Candidate(NamedTuple):
    """One person in one example."""

    example_index: int
    actor_id: int
    #: The person's size, confidence and time in view, relative to the example's highest.
    salience: float
    #: The mean of `Collection.compute_features` over their windows in the range.
    features: NDArray[np.float32]


def parse_time(value: str | float) -> float:
    """Convert seconds, M:SS or H:MM:SS, each with an optional fraction, to seconds.

    Raises:
        ConfigurationError: `value` has another form, or a field after the first exceeds 59.
    """
    text = value.strip() if isinstance(value, str) else f"{value:f}"
    if match := _TIME_PATTERN.fullmatch(text):
        fields = [float(field.replace(",", ".")) for field in match.groups() if field]
        if all(field < 60 for field in fields[1:]):
            return sum(field * 60**power for power, field in enumerate(reversed(fields)))
    raise ConfigurationError(f"{value!r} is not a time such as 75, 1:15 or 00:01:15.5.")


def resolve_video_name(collection: Collection, name: str) -> str:
    """Return the store's name of a video, given that name, its path, or a unique suffix.

    Raises:
        ConfigurationError: `name` matches no video, several, or one without embeddings.
    """
    if name in collection.records:
        return name
    try:
        names = [record.video for record in select_videos(collection.store, [name])]
    except ConfigurationError:
        names = []
        with suppress(DatasetError):
            names = [*match_videos({name: None}, collection.store.records)]
    if len(names) != 1:
        raise ConfigurationError(
            f"{name!r} is not one video of the store {collection.store.root}. Give a path, or a "
            f"full name such as {min(collection.records)!r}."
        )
    if names[0] not in collection.records:
        raise ConfigurationError(
            f"The video {names[0]!r} has no embeddings. Run `tubeflow reprocess --replace`."
        )
    return names[0]


def read_track_tables(
    collection: Collection, videos: Iterable[str]
) -> Iterator[tuple[str, Tracks, Embeddings]]:
    """Yield each video's name, tracks and embeddings, reading a bounded batch at a time."""
    records = [collection.records[video] for video in videos]
    for batch in batch_records(sorted(records, key=lambda record: record.embeddings_file or "")):
        embeddings = collection.store.read_embeddings(batch)
        for video, tracks in collection.store.read_tracks(batch).items():
            yield video, tracks, embeddings[video]


def find_candidates(collection: Collection, examples: Sequence[Example]) -> list[Candidate]:
    """Return the people of each example, in the examples' order and most salient first.

    Raises:
        DatasetError: An example's range has nobody, or not its `actor_id`.
    """
    indices_by_video = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_video[example.video].append(index)
    candidates = [
        candidate
        for video, tracks, embeddings in read_track_tables(collection, indices_by_video)
        for index in indices_by_video[video]
        for candidate in _describe_people(collection, index, examples[index], tracks, embeddings)
    ]
    return sorted(candidates, key=lambda candidate: candidate.example_index)


def _describe_people(
    collection: Collection, index: int, example: Example, tracks: Tracks, embeddings: Embeddings
) -> Iterator[Candidate]:
    overlaps_s = np.minimum(embeddings.stop_s, example.stop_s) - np.maximum(
        embeddings.start_s, example.start_s
    )
    is_visible = (tracks.start_s < example.stop_s) & (tracks.stop_s > example.start_s)
    actor_ids = np.intersect1d(embeddings.actor_ids[overlaps_s > 0], tracks.actor_ids[is_visible])
    if not len(actor_ids) or example.actor_id not in (None, *actor_ids):
        record = collection.records[example.video]
        duration_s = max(record.frames / (record.fps or np.inf), tracks.stop_s.max(initial=0))
        subject = f"actor_id {example.actor_id} is not" if len(actor_ids) else "nobody is"
        detail = f"has actor_id {', '.join(map(str, actor_ids[:20]))} there"
        raise DatasetError(
            f"{example.location}: {subject} tracked in {example.video} from {example.start_s:g} s "
            f"to {example.stop_s:g} s. The video "
            f"{detail if len(actor_ids) else f'lasts {duration_s:.1f} s'}."
        )
    if example.actor_id is not None:
        actor_ids = np.array([example.actor_id])
    boxes = tracks.boxes[is_visible]
    weights = (boxes[:, 2:] - boxes[:, :2]).prod(1) ** 0.5 * tracks.scores[is_visible] + 1e-6
    saliences = np.bincount(tracks.actor_ids[is_visible], weights)[actor_ids]
    for rank in np.argsort(-saliences, kind="stable")[:MAX_CANDIDATE_COUNT]:
        rows = np.flatnonzero((embeddings.actor_ids == actor_ids[rank]) & (overlaps_s > 0))
        features = collection.compute_features(embeddings.vectors[rows])
        mean = np.average(features, 0, overlaps_s[rows]).astype(np.float32)
        yield Candidate(index, int(actor_ids[rank]), saliences[rank] / saliences.max(), mean)
