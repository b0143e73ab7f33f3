"""The flow that computes only optical flow and body-part maps."""

import logging
from functools import partial
from io import BytesIO
from pathlib import Path

import pandas as pd

from tubeflow.errors import ConfigurationError
from tubeflow.flows import DEFAULT_STORE
from tubeflow.flows.runtime.flow_definition import define_flow
from tubeflow.flows.runtime.location_parameter import PathOrUrl
from tubeflow.flows.runtime.store_run import StoreRun, open_store_run
from tubeflow.storage.atomic_write import write_bytes_atomically
from tubeflow.storage.filesystem import Location, require_local_path
from tubeflow.storage.store.paths import CUE_INDEX_FILE_NAME
from tubeflow.storage.store.video_discovery import find_videos
from tubeflow.tasks.config.run_config import BASE_MODEL, RunConfig
from tubeflow.tasks.preprocessing.frame_sampling import SHORT_SIDE
from tubeflow.tasks.stages.context import VideoJob
from tubeflow.tasks.stages.extraction import (
    SHORT_SIDE_RANGE,
    DenseflowExporter,
    cache_cues,
    resolve_directory_collisions,
)
from tubeflow.tasks.stages.resource_checks import check_disk_space_for_cues
from tubeflow.tasks.summary import Summary

logger = logging.getLogger(__name__)


@define_flow
def extract(
    paths: list[PathOrUrl] | PathOrUrl,
    store: PathOrUrl = DEFAULT_STORE,
    size: int | None = None,
    denseflow: Path | None = None,
    bound: int = 32,
    settings: list[str] | None = None,
    replace: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Summary:
    """Write flow and part maps to the store as HDF5, or export flow as denseflow's JPEGs.

    Args:
        paths: Video files or URLs, or directories or prefixes to search for them.
        store: The directory for the cues, and for their index `extracted.parquet`.
        size: The shorter side in pixels. By default 240, or with `denseflow` the video's.
        denseflow: An output directory for JPEGs, which are written instead of HDF5.
        bound: The displacement in pixels at which the JPEGs saturate.
        settings: KEY=VALUE overrides, such as flow=opencv.
        replace: Allow overwriting JPEGs that were computed from another file.
        workers: The number of local workers. By default one per GPU or core.
        scheduler: The address of a Dask scheduler to use instead.

    Returns:
        The run's counts.

    Raises:
        VideosFailed: At least one video failed. The others are finished first.
        TubeflowError: An argument is invalid, or the store, model or cluster is unusable.
    """
    if size is not None and size not in SHORT_SIDE_RANGE:
        raise ConfigurationError(
            f"--size must be from {SHORT_SIDE_RANGE[0]} to {SHORT_SIDE_RANGE[-1]}; got {size}."
        )
    if bound < 1:
        raise ConfigurationError(f"--bound must be at least 1; got {bound}.")
    if denseflow:
        require_local_path(denseflow, "--denseflow")
    roots = paths if isinstance(paths, list) else [paths]
    run_config = RunConfig.load_for_model(BASE_MODEL, settings or [])
    with open_store_run(store, lambda _: run_config, workers, scheduler) as run:
        run.evicts_cues = False
        jobs = run.probe_videos(find_videos(roots, run.store.records), probe_all=True)
        if not jobs:
            raise ConfigurationError(f"There is no video in {', '.join(map(str, roots))}.")
        output_path: Location
        if denseflow:
            output_path = denseflow.expanduser().resolve()
            output_path.mkdir(parents=True, exist_ok=True)
            run.cluster.require_paths([output_path])
            directory_overrides = resolve_directory_collisions(job.source.video for job in jobs)
            exporter = DenseflowExporter(
                output_path, directory_overrides, run_config.settings, size, bound, replace
            )
            run.summary.computed = len(run.map_videos("Flow", exporter.export_video, jobs))
        else:
            output_path = run.store.root / CUE_INDEX_FILE_NAME
            rows = _extract_cues(run, jobs, size)
            _update_index(output_path, rows)
            run.summary.computed = len(rows)
        summary = run.finish_run()
    logger.info("%s: %s", "Flow" if denseflow else "List of the cues", output_path)
    return summary.raise_for_failures()


def _extract_cues(run: StoreRun, jobs: list[VideoJob], short_side: int | None) -> pd.DataFrame:
    """Cache the cues of `jobs`, and return an index row for each video that succeeded."""
    size = short_side or SHORT_SIDE
    if isinstance(run.store.root, Path):
        check_disk_space_for_cues(run.store, jobs, size)
    context = run.build_stage_context()
    cue_paths = run.map_videos("Flow and parts", partial(cache_cues, context, short_side), jobs)
    rows = [
        {"video": name, "path": job.record.path, "size": size} | cue_paths[name]
        for job in jobs
        if (name := job.source.video) in cue_paths
    ]
    return pd.DataFrame(rows, columns=["video", "path", "size", "flow", "parts"])


def _update_index(index_path: Location, rows: pd.DataFrame) -> None:
    if index_path.exists():
        rows = pd.concat([pd.read_parquet(BytesIO(index_path.read_bytes())), rows])
    content = rows.drop_duplicates(["path", "size"], keep="last").to_parquet(index=False)
    write_bytes_atomically(index_path, content)
