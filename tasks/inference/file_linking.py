"""Links the detections of an imported file, and stores the tubes."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import ojla
from tubeflow.errors import ConfigurationError, DatasetError, StoreError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store import Store
from tubeflow.storage.store.cache_keys import compute_cache_key
from tubeflow.storage.store.schemas import (
    Detections,
    VideoRecord,
    VideoResult,
    escape_invalid_utf8,
)
from tubeflow.storage.store.sparse_scores import split_frame_batches
from tubeflow.storage.video import DEFAULT_FPS
from tubeflow.tasks.config.run_config import IMPORTED_MODEL_NAME
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.inference.linking import link_detections
from tubeflow.tasks.summary import format_count

logger = logging.getLogger(__name__)


def link_file(
    path: Path,
    store_directory: Location,
    labels: Sequence[str] | None,
    fps: float | None,
    setting_overrides: list[str],
    replace: bool,
) -> Store:
    """Link every video of a detection file, and commit the results to a store.

    Args:
        path: A file that `read_detections` accepts.
        store_directory: The store, which is created if it does not exist.
        labels: The class names, if the file has none.
        fps: The frame rate of every video. None uses the file's, or else DEFAULT_FPS.
        setting_overrides: KEY=VALUE strings, of which `link.*` are used.
        replace: Whether results of another model, or from another file, may be overwritten.

    Raises:
        ConfigurationError: A setting or `fps` is invalid.
        DatasetError: The file is missing or malformed.
        StoreError: The store has conflicting results, and `replace` is false.
    """
    # Imported here because it loads pandas, which workers do not need.
    from tubeflow.storage.foreign import read_detections

    options, path = Settings.parse_overrides(setting_overrides).link, path.expanduser().resolve()
    try:
        ojla.Linker(options, fps=DEFAULT_FPS if fps is None else fps)
    except ValueError as error:
        raise ConfigurationError(f"Invalid --fps: {error}") from error
    imported = read_detections(path, labels, allow_sparse=True)
    stored_path = escape_invalid_utf8(path)
    model_digest = compute_cache_key(IMPORTED_MODEL_NAME, imported.labels)
    with Store.open_for_writing(store_directory) as store:
        if not replace:
            _validate_no_conflict(store, list(imported.videos), stored_path, model_digest)
        results = []
        for video_name, detections in imported.videos.items():
            video_fps = fps or imported.frame_rates.get(video_name, DEFAULT_FPS)
            record = VideoRecord(
                video_name, stored_path, frames=int(detections.frames.max(initial=-1)) + 1,
                fps=video_fps, model=IMPORTED_MODEL_NAME, labels=tuple(imported.labels),
            )  # fmt: skip
            try:
                tubes = _link_imported_detections(detections, video_fps, options)
            except ValueError as error:
                raise DatasetError(
                    f"Cannot link video {video_name!r} of {path}: {error}"
                ) from error
            results.append(VideoResult(record, detections, tubes))
        store.update_settings(
            model=None, model_digest=model_digest, labels=imported.labels, set=[], named=[],
            values={"link": dataclasses.asdict(options)},
        )  # fmt: skip
        store.commit_results(results)
        store.validate_no_lost_rows()
    tube_count = sum(len(result.tubes or ()) for result in results)
    counts = format_count(tube_count, "tube"), format_count(len(results), "video")
    logger.info("%s in %s: %s", *counts, store.root / "tubes")
    return store


def _link_imported_detections(
    detections: Detections, fps: float, options: ojla.Options
) -> list[ojla.Tube]:
    """Link as `link_detections` does. Sparse scores are dense only for one batch at a time."""
    if not (scores := detections.sparse_scores):
        return link_detections(detections, fps, options)
    # The linker holds dense rows while a tube lasts, so the labels that never occur are omitted.
    labels = np.union1d(scores.label_indices, [0, scores.label_count - 1])
    scores = dataclasses.replace(
        scores, label_count=len(labels), label_indices=np.searchsorted(labels, scores.label_indices)
    )
    linker = ojla.Linker(options, fps=fps)
    for start, stop in split_frame_batches(detections.frames, scores.label_count):
        rows = slice(start, stop)
        linker.update_frames(
            detections.frames[rows], detections.boxes[rows], scores.densify_rows(start, stop)
        )
    return [dataclasses.replace(tube, label=int(labels[tube.label])) for tube in linker.finish()]


def _validate_no_conflict(
    store: Store, video_names: Sequence[str], path: str, model_digest: str
) -> None:
    remedy = "Name another --store, or add --replace."
    if store.records and store.settings.get("model_digest") != model_digest:
        raise StoreError(
            f"The store {store.root} holds results of another model, or with other labels. {remedy}"
        )
    for video_name in video_names:
        if (record := store.records.get(video_name)) and record.path != path:
            raise StoreError(
                f"The store {store.root} has a video {video_name!r} from {record.path}. {remedy}"
            )
