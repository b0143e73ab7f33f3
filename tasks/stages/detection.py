"""The worker functions of detection: probe, detect, rescore and relink. They import torch late."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tubeflow.errors import VideoError
from tubeflow.storage import video
from tubeflow.storage.store import Store
from tubeflow.storage.store.paths import get_cues_directory
from tubeflow.storage.store.schemas import (
    Detections,
    VideoRecord,
    VideoResult,
    decode_detections,
    split_rows_by_video,
)
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.storage.store.video_discovery import identify_video
from tubeflow.tasks.config.run_config import RunConfig, mark_succeeded
from tubeflow.tasks.inference.linking import link_detections
from tubeflow.tasks.stages.context import (
    StageContext,
    StageFailure,
    VideoJob,
    WorkerContext,
    load_worker_model,
)

type TrackTables = tuple[Tracks, Embeddings]


class StageOutput(NamedTuple):
    """One video's rows, and the seconds spent in each stage of the pipeline."""

    result: VideoResult
    stage_seconds: dict[str, float]


class ReuseJob(NamedTuple):
    """A video, and the record with its stored rows: its own, or that of an identical file."""

    target: VideoJob
    origin: VideoRecord

    @property
    def is_copy(self) -> bool:
        """Whether the rows are another video's."""
        return self.origin.video != self.target.record.video

    def build_record(self) -> VideoRecord:
        """Return the record of the origin's rows, for the target's file."""
        target = self.target.record
        return replace(
            self.origin, video=target.video, path=target.path, stamp=target.stamp,
            fingerprint=target.fingerprint, numbering=target.numbering,
        )  # fmt: skip


def import_pipeline() -> None:
    """Import torch and every module that `detect_tubes` would import on first use."""
    import tubeflow.networks.loading.descriptor_model
    import tubeflow.networks.loading.full_frame_model
    import tubeflow.networks.loading.model_loader
    import tubeflow.networks.loading.person_clip_model
    import tubeflow.tasks.inference.pipeline  # noqa: F401


def probe_video(job: VideoJob, worker: WorkerContext) -> VideoJob:
    """Fingerprint a file and read its header. A corrupt file can crash or stall the process.

    Returns:
        The job with a current fingerprint, and with either `info` or `failure` set.
    """
    record = identify_video(job.source, job.record)
    job = replace(job, source=job.source.with_stamp(record.stamp), record=record)
    try:
        return replace(job, info=video.probe_video(job.source.path))
    except VideoError as error:
        return replace(job, failure=StageFailure.from_exception(error))


def detect_tubes(context: StageContext, job: VideoJob, worker: WorkerContext) -> StageOutput:
    """Decode and score a probed video, and link its detections into tubes.

    Raises:
        VideoError: The video cannot be decoded.
        ModelError: The model cannot be loaded.
    """
    from tubeflow.tasks.inference.pipeline import score_video

    run_config, settings = context.run_config, context.run_config.settings
    store_directory = context.store_directory if settings.keep_cues else None
    detections, tracks, embeddings, info, stage_seconds, warning = score_video(
        job.source,
        load_worker_model(context, worker),
        settings,
        get_cues_directory(store_directory) if store_directory else None,
        labels=run_config.labels,
        fingerprint=job.record.fingerprint,
        progress=worker.report_progress,
        person_boxes=job.box_source.boxes,
    )
    record = replace(
        job.record, frames=info.frame_count, fps=info.fps, width=info.width, height=info.height,
        warning=warning,
    )  # fmt: skip
    frame_limit = job.source.numbering.frame_count
    is_truncated = frame_limit == record.frames != (job.info.frame_count if job.info else 0)
    tracks_key = run_config.compute_tracks_key(
        record, frame_limit if is_truncated else None, job.box_source.digest
    )
    record = _mark_scored(replace(record, tracks_key=tracks_key), run_config)
    return _link_video(run_config, record, detections, (tracks, embeddings), stage_seconds)


def rescore_videos(
    context: StageContext, batch: Sequence[ReuseJob], worker: WorkerContext
) -> list[StageOutput]:
    """Score stored tracks and embeddings with the run's model and labels, and link the result.

    Args:
        context: The run's model, settings and store.
        batch: Jobs whose embeddings share a file, which is then read only once.
        worker: Receives one unit of progress per video.

    Returns:
        An output for each job, in order.

    Raises:
        ModelError: The model cannot be loaded.
    """
    from tubeflow.tasks.inference.action_scoring import score_tracks

    assert context.store_root
    run_config, components = context.run_config, load_worker_model(context, worker)
    track_tables = _read_track_tables(Store(context.store_root, prefetch=()), batch)
    outputs = []
    for job in batch:
        start_time, tables = time.perf_counter(), track_tables[job.origin.video]
        detections = score_tracks(
            *tables, components, run_config.labels, run_config.settings.people
        )
        stage_seconds = {"chain": time.perf_counter() - start_time}
        record = _mark_scored(job.build_record(), run_config)
        new_tables = tables if job.is_copy else None
        outputs.append(_link_video(run_config, record, detections, new_tables, stage_seconds))
        worker.report_progress(1)
    return outputs


def relink_videos(
    context: StageContext, batch: Sequence[ReuseJob], worker: WorkerContext
) -> list[StageOutput]:
    """Link stored detections into tubes with the run's settings.

    Args:
        context: The run's settings and store.
        batch: Jobs whose detections share a file, which is then read only once.
        worker: Receives one unit of progress per video.

    Returns:
        An output for each job, in order.
    """
    assert context.store_root
    store = Store(context.store_root, prefetch=())
    rows = store.read_table("detections", {job.origin.video: job.origin for job in batch}.values())
    video_rows = dict(split_rows_by_video(rows))
    track_tables = _read_track_tables(store, (job for job in batch if job.is_copy))
    outputs = []
    for job in batch:
        origin = job.origin
        detections = decode_detections(video_rows.get(origin.video, rows[:0]), len(origin.labels))
        tables = track_tables[origin.video] if job.is_copy else None
        outputs.append(_link_video(context.run_config, job.build_record(), detections, tables, {}))
        worker.report_progress(1)
    return outputs


def _read_track_tables(store: Store, jobs: Iterable[ReuseJob]) -> dict[str, TrackTables]:
    origins = {job.origin.video: job.origin for job in jobs}.values()
    tracks, embeddings = store.read_tracks(origins), store.read_embeddings(origins)
    return {name: (tracks[name], embeddings[name]) for name in tracks}


def _mark_scored(record: VideoRecord, run_config: RunConfig) -> VideoRecord:
    card = run_config.card
    return replace(
        record, model=card.name, model_digest=card.digest, labels=run_config.labels.all_labels,
        detections_key=run_config.compute_detections_key(record),
    )  # fmt: skip


def _link_video(
    run_config: RunConfig,
    record: VideoRecord,
    detections: Detections,
    new_tables: TrackTables | None,
    stage_seconds: dict[str, float],
) -> StageOutput:
    """Finish a video. Without `new_tables`, its stored tracks and embeddings remain."""
    start_time = time.perf_counter()
    tubes = link_detections(detections, record.fps, run_config.settings.link)
    record = replace(mark_succeeded(record), tubes_key=run_config.tubes_key)
    result = VideoResult(record, detections, tubes, *(new_tables or (None, None)))
    return StageOutput(result, stage_seconds | {"link": time.perf_counter() - start_time})
