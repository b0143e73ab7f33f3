"""The functions of the flows `detect` and `reprocess`. Importing them loads no Prefect or Dask."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tubeflow.errors import ConfigurationError
from tubeflow.flows import DEFAULT_STORE
from tubeflow.flows.runtime.location_parameter import PathOrUrl
from tubeflow.flows.runtime.store_run import StoreRun, open_store_run
from tubeflow.storage.filesystem import Location, resolve_location
from tubeflow.storage.store import Store
from tubeflow.storage.store.video_discovery import find_missing_videos, find_videos, locate_videos
from tubeflow.storage.video import Source
from tubeflow.tasks.config.box_sources import assign_box_files, load_box_sources, resolve_box_file
from tubeflow.tasks.config.labels import RequestedLabels
from tubeflow.tasks.config.run_config import (
    IMPORTED_MODEL_NAME,
    RunConfig,
    apply_stored_numbering,
)
from tubeflow.tasks.config.settings import add_keep_cues_override
from tubeflow.tasks.stages.context import VideoJob
from tubeflow.tasks.summary import Summary

logger = logging.getLogger(__name__)


def detect(
    paths: list[PathOrUrl] | PathOrUrl,
    store: PathOrUrl = DEFAULT_STORE,
    model: str | None = None,
    settings: list[str] | None = None,
    keep_cues: bool | None = None,
    replace: bool = False,
    prune: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    labels: list[str] | str | None = None,
    person_boxes: str | Path | None = None,
) -> Summary:
    """Detect the action tubes of videos that are new or changed.

    Args:
        paths: Video files or URLs, or directories or prefixes to search for them.
        store: The directory or `s3://` prefix for the results.
        model: A shipped model's name or a model directory. By default the store's, or everyday.
        settings: KEY=VALUE overrides, which are saved in the store.
        keep_cues: Whether to cache flow and part maps. By default the saved value, or else true.
        replace: Allow a model or labels that differ from the store's, and recompute the rows of
            earlier versions.
        prune: Remove the rows of videos under `paths` whose files are missing.
        workers: The number of local workers. By default one per GPU or core.
        scheduler: The address of a Dask scheduler to use instead.
        labels: Free-text action labels. By default the store's; if empty, the model's.
        person_boxes: A file of person detections or tracks, which replaces the model's detector
            for these videos, in later runs too. If empty, the detector is restored.

    Returns:
        The run's counts, and the path of its report.

    Raises:
        VideosFailed: At least one video failed. The others are finished first.
        TubeflowError: An argument is invalid, or the store, model or cluster is unusable.
    """
    roots = paths if isinstance(paths, list) else [paths]
    box_file = resolve_box_file(person_boxes)
    select_config = partial(
        RunConfig.load_for_store,
        model=model,
        setting_overrides=add_keep_cues_override(settings, keep_cues),
        replace=replace,
        requested_labels=RequestedLabels.parse_labels(labels),
    )
    with open_store_run(store, select_config, workers, scheduler) as run:
        sources = find_videos(roots, run.store.records)
        missing_videos = find_missing_videos(roots, run.store.records) if prune else []
        if not sources:
            raise ConfigurationError(f"There is no video in {', '.join(map(str, roots))}.")
        resolved_roots = list(map(resolve_location, roots))
        directories = {str(root) for root in resolved_roots if root.is_dir()}
        jobs = _create_jobs(run, sources, box_file, sorted(directories))
        directories.update(run.store.settings.get("roots", ()))
        run.store.update_settings(roots=sorted(directories))
        return _update_store(run, jobs, missing_videos, f"detect-{resolved_roots[0].name}")


def reprocess(
    store: PathOrUrl = DEFAULT_STORE,
    model: str | None = None,
    settings: list[str] | None = None,
    replace: bool = False,
    prune: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    labels: list[str] | str | None = None,
) -> Summary:
    """Update a store's videos, and add new ones from the directories that were passed to detect.

    Args:
        store: The directory of the results. If it has none yet, the flow does nothing.
        model: A shipped model's name or a model directory. By default the store's.
        settings: KEY=VALUE overrides, which are saved in the store.
        replace: Allow a model or labels that differ from the store's, and recompute the rows of
            earlier versions.
        prune: Remove the rows of videos whose files are missing from those directories.
        workers: The number of local workers. By default one per GPU or core.
        scheduler: The address of a Dask scheduler to use instead.
        labels: Free-text action labels. By default the store's; if empty, the model's.

    Returns:
        The run's counts, and the path of its report.

    Raises:
        VideosFailed: At least one video failed. The others are finished first.
        TubeflowError: An argument is invalid, or the store, model or cluster is unusable.
    """
    existing_store = Store.open_existing(store)
    if not existing_store or not existing_store.settings.get("model"):
        if existing_store and any(existing_store.find_damage()):
            _repair_imported_results(store, prune)
        root = resolve_location(store)
        logger.info("Nothing to reprocess: no run has detected anything into %s.", root)
        return Summary(store)
    select_config = partial(
        RunConfig.load_for_store,
        model=model,
        setting_overrides=settings or [],
        replace=replace,
        requested_labels=RequestedLabels.parse_labels(labels),
    )
    with open_store_run(store, select_config, workers, scheduler) as run:
        records, roots = run.store.records, run.store.settings.get("roots", [])
        if missing_roots := [root for root in roots if not resolve_location(root).is_dir()]:
            logger.info("Not there, so not searched: %s", ", ".join(missing_roots))
        sources = find_videos([root for root in roots if root not in missing_roots], records)
        discovered_videos = {source.video for source in sources}
        other_locations = locate_videos(
            record
            for record in records.values()
            if record.video not in discovered_videos and record.model != IMPORTED_MODEL_NAME
        )
        sources += [Source(video, path) for video, path in other_locations.items() if path]
        missing_videos = []
        if prune:
            # A root whose videos have all moved elsewhere has nothing to prune, and may be missing.
            roots_in_use = [
                root
                for root in roots
                if any(
                    record.path.startswith(f"{root.rstrip('/')}/") for record in records.values()
                )
            ]
            missing_videos = find_missing_videos(roots_in_use, records)
        jobs = _create_jobs(run, sources)
        offline_videos = {video for video, path in other_locations.items() if not path}
        jobs += run.create_offline_jobs(
            records[video] for video in sorted(offline_videos.difference(missing_videos))
        )
        return _update_store(run, jobs, missing_videos, "reprocess", prune_lost=prune)


def _repair_imported_results(root: Location, prune: bool) -> None:
    """Repair a store that has no model, and so cannot recompute lost rows."""
    with Store.open_for_writing(root) as store:
        if prune:
            store.remove_videos(record.video for record in store.list_lost_records())
        store.validate_no_lost_rows()


def _create_jobs(
    run: StoreRun, sources: Sequence[Source], box_file: str | None = None, roots: Sequence[str] = ()
) -> list[VideoJob]:
    """Probe videos with their stored numbering and person boxes. See `assign_box_files`."""
    store = run.store
    sources = [
        apply_stored_numbering(source, store.records.get(source.video)) for source in sources
    ]
    box_files = assign_box_files(store, sources, box_file, roots)
    box_sources = load_box_sources(store, (source.video for source in sources), box_files, box_file)
    jobs = run.probe_videos(sources, box_sources)
    if box_files != store.settings.get("person_boxes", {}):
        store.update_settings(person_boxes=box_files)
    return jobs


def _update_store(
    run: StoreRun,
    jobs: Sequence[VideoJob],
    missing_videos: list[str],
    report_name: str,
    *,
    prune_lost: bool = False,
) -> Summary:
    store, sources = run.store, [job.source for job in jobs]
    run.update_videos(jobs)
    if prune_lost:
        missing_videos = [*missing_videos, *(record.video for record in store.list_lost_records())]
    # A video that has only moved is among the sources, under its stored name.
    if pruned_videos := sorted(set(missing_videos) - {source.video for source in sources}):
        store.remove_videos(pruned_videos)
        run.summary.pruned, run.summary.changed = len(pruned_videos), True
    summary = run.finish_run()
    summary.report = store.create_report_directory(report_name) / "report.html"
    if summary.changed or not summary.report.exists():
        from tubeflow.tasks.reporting.html_report import write_report  # loads pandas

        write_report(
            summary.report.parent, store, [store.records[source.video] for source in sources],
            title=report_name, settings=store.settings["values"],
            stage_seconds=summary.stage_seconds,
        )  # fmt: skip
    logger.info("Tubes: %s\nReport: %s", store.root / "tubes", summary.report)
    return summary.raise_for_failures()
