"""Selection of stored videos and tubes by name, path, label and score."""

from collections.abc import Collection, Iterator, Sequence

from ojla import Tube
from tubeflow.errors import ConfigurationError, StoreError
from tubeflow.storage.filesystem import Location, resolve_location
from tubeflow.storage.store.result_store import Store
from tubeflow.storage.store.schemas import VideoRecord, escape_invalid_utf8

#: The rows of about this many frames are in memory at a time.
FRAME_BATCH_SIZE = 500_000


def open_snapshot(root: Location, videos: Sequence[str] | None) -> Store:
    """Open a store to read the tubes of `videos`. On S3, those of all videos are prefetched."""
    return Store(root) if videos else Store(root, prefetch=("videos", "tubes", "boxes"))


def select_videos(
    store: Store, videos: Sequence[str] = (), *, include_failed: bool = False
) -> list[VideoRecord]:
    """Return records with the status `done`, sorted by name.

    Args:
        store: The store to query.
        videos: Video names, file paths or directory paths. Empty selects every video.
        include_failed: Also select a failed video that has the rows of an earlier attempt.

    Raises:
        StoreError: The store has no finished video.
        ConfigurationError: An element of `videos` matches no finished video.
    """
    finished = {
        name: record
        for name, record in store.records.items()
        if record.status == "done" or (include_failed and record.labels)
    }
    if not finished:
        raise StoreError(f"The store {store.root} has no finished video. Run `tubeflow detect`.")
    selected_names = set() if videos else set(finished)
    for query in videos:
        path = escape_invalid_utf8(resolve_location(query))
        matches = {query} & finished.keys() or {
            name
            for name, record in finished.items()
            if record.path == path or record.path.startswith(path.rstrip("/") + "/")
        }
        if not matches:
            raise ConfigurationError(
                f"The store has no finished video {query!r}. Give a path, or a name such as "
                f"{min(finished)!r}."
            )
        selected_names |= matches
    return [finished[name] for name in sorted(selected_names)]


def validate_labels(records: Sequence[VideoRecord], labels: Collection[str]) -> None:
    """Raise ConfigurationError if one of `labels` was scored in none of `records`."""
    stored_labels = sorted(set().union(*{record.labels for record in records}))
    if unknown_labels := [label for label in labels if label not in stored_labels]:
        raise ConfigurationError(
            f"There is no label {unknown_labels[0]!r}. Choose from {', '.join(stored_labels)}."
        )


def filter_tubes(
    tubes: Sequence[Tube], record: VideoRecord, labels: Collection[str], min_score: float = 0.0
) -> list[Tube]:
    """Return the tubes that reach `min_score` and have one of `labels`, or any if it is empty."""
    return [
        tube
        for tube in tubes
        if tube.score >= min_score and (not labels or record.labels[tube.label] in labels)
    ]


def batch_records(records: Sequence[VideoRecord]) -> Iterator[list[VideoRecord]]:
    """Yield consecutive batches of records, each of about FRAME_BATCH_SIZE frames."""
    batch, frame_count = [], 0
    for record in records:
        batch.append(record)
        frame_count += record.frames
        if frame_count >= FRAME_BATCH_SIZE or record is records[-1]:
            yield batch
            batch, frame_count = [], 0
