"""The status of a store, computed without decoding a video or taking the lock."""

import shlex

from rich.filesize import decimal

from tubeflow.errors import ModelError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.store.video_discovery import is_file_unchanged, locate_videos
from tubeflow.storage.video import Source
from tubeflow.tasks.config.box_sources import BoxSource, load_box_sources
from tubeflow.tasks.config.run_config import IMPORTED_MODEL_NAME, RunConfig, apply_stored_numbering
from tubeflow.tasks.summary import MAX_LISTED_FAILURES, format_count, format_warnings

STATE_HINTS = {
    "done": "",
    "stale": "the file, model or settings changed: `tubeflow reprocess` brings them up to date",
    "failed": "",
    "gone": "the file no longer exists: see `tubeflow detect --prune`",
}


def group_records_by_state(store: Store) -> dict[str, list[VideoRecord]]:
    """Group a store's records under the keys of `STATE_HINTS`.

    If the store's model cannot be read, only a change of its file makes a video stale.
    """
    return _group_records(store, _load_run_config(store), store.find_damage()[1])


def format_store_status(store: Store) -> str:
    """Format a store's model, settings, video counts, disk usage and first failures."""
    run_config, stored_settings = _load_run_config(store), store.settings
    damaged_paths, damaged_records = store.find_damage()
    groups = _group_records(store, run_config, damaged_records)
    lines = [f"Store     {store.root}"]
    if "labels" in stored_settings:
        model = stored_settings["model"] or IMPORTED_MODEL_NAME
        lines.append(f"Model     {model}, {len(stored_settings['labels'])} labels")
        lines.append(f"Settings  {' '.join(stored_settings['set']) or 'defaults'}")
    if isinstance(run_config, ModelError):
        lines.append(f"Warning   Results were not checked against the model. {run_config}")
    for state, records in groups.items():
        hint = f"  ({STATE_HINTS[state]})" if records and STATE_HINTS[state] else ""
        lines.append(f"{state:<10}{len(records):,}{hint}")
    lines += _format_upgrade_hints(store, run_config, groups["done"])
    disk_usage = store.measure_disk_usage()
    breakdown = ", ".join(f"{name} {decimal(size)}" for name, size in disk_usage.items())
    lines.append(f"Disk      {decimal(sum(disk_usage.values()))} ({breakdown})")
    if damaged_paths or damaged_records:
        lines.append(
            f"Damaged   {len(damaged_paths):,} files missing or corrupt, {len(damaged_records):,} "
            "videos with lost rows: `tubeflow reprocess` recomputes them"
        )
    lines += [f"Damaged: {path}" for path in damaged_paths[:MAX_LISTED_FAILURES]]
    lines += [f"Lost: {r.video}: {r.lost_tables}" for r in damaged_records[:MAX_LISTED_FAILURES]]
    lines += format_warnings({r.video: r.warning for r in store.records.values() if r.warning})
    lines += [f"Failed: {r.video}: {r.error}" for r in groups["failed"][:MAX_LISTED_FAILURES]]
    return "\n".join(lines)


def _format_upgrade_hints(
    store: Store, run_config: RunConfig | ModelError, done_records: list[VideoRecord]
) -> list[str]:
    """Count the videos without tracks, and the others that keep an earlier version's rows."""
    command = f"`tubeflow reprocess --replace --store {shlex.quote(str(store.root))}`"
    trackless_count = sum(
        bool(record.detections_key and not record.tracks_key) for record in store.records.values()
    )
    outdated_count = isinstance(run_config, RunConfig) and sum(
        run_config.is_outdated(record) for record in done_records if record.tracks_key
    )
    lines = []
    if trackless_count:
        videos = format_count(trackless_count, "video")
        lines.append(f"Tracks    missing for {videos}: {command} computes them")
    if outdated_count:
        videos = format_count(outdated_count, "video")
        lines.append(f"Outdated  {videos} from an earlier version: {command} recomputes them")
    return lines


def _load_run_config(store: Store) -> RunConfig | ModelError:
    """Return the error if the store's model is missing, damaged or of another format."""
    try:
        run_config = RunConfig.load_saved(store)
        _ = run_config.card.feature_digest
        return run_config
    except ModelError as error:
        return error


def _group_records(
    store: Store, run_config: RunConfig | ModelError, damaged_records: list[VideoRecord]
) -> dict[str, list[VideoRecord]]:
    groups: dict[str, list[VideoRecord]] = {state: [] for state in STATE_HINTS}
    locations = locate_videos(store.records.values())
    box_sources = load_box_sources(store, store.records)
    for record in (store.records | {record.video: record for record in damaged_records}).values():
        boxes_digest = box_sources.get(record.video, BoxSource()).digest
        groups[_get_state(record, locations[record.video], run_config, boxes_digest)].append(record)
    return groups


def _get_state(
    record: VideoRecord,
    location: Location | None,
    run_config: RunConfig | ModelError,
    boxes_digest: str,
) -> str:
    if record.lost_tables:
        return "stale"
    is_stream_segment = record.status == "done" and not record.path
    if record.model == IMPORTED_MODEL_NAME or is_stream_segment:
        return "done"
    if not location:
        return "gone"
    if record.status == "failed":
        return "failed"
    # The source as `reprocess` reads it.
    source = apply_stored_numbering(Source(record.video, location), record)
    frame_limit = source.numbering.frame_count
    is_current = (
        isinstance(run_config, ModelError)
        or run_config.get_first_stale_stage(record, frame_limit, boxes_digest) == "none"
    )
    return "done" if is_current and is_file_unchanged(source, record) else "stale"
