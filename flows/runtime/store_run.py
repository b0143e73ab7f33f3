"""One run on a store: find the stale videos, compute them on the cluster, commit the results."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from tubeflow.errors import ConfigurationError
from tubeflow.flows.runtime.dask_cluster import Cluster
from tubeflow.flows.runtime.run_recording import record_failures
from tubeflow.flows.runtime.sharding import MAX_SHARD_VIDEOS, ShardResults, WorkUnit, run_stage
from tubeflow.storage.filesystem import Location, Url
from tubeflow.storage.store import Store
from tubeflow.storage.store.cue_files import evict_cues, remove_cues
from tubeflow.storage.store.result_store import describe_lost_rows
from tubeflow.storage.store.schemas import VideoRecord, VideoResult, escape_invalid_utf8
from tubeflow.storage.store.video_discovery import is_file_unchanged, locate_videos
from tubeflow.storage.video import Source
from tubeflow.tasks.config.box_sources import BoxSource, load_box_sources
from tubeflow.tasks.config.run_config import (
    IMPORTED_MODEL_NAME,
    RunConfig,
    apply_stored_numbering,
    get_boxes_digest,
    mark_succeeded,
)
from tubeflow.tasks.stages.concurrent_stage import ConcurrentVideoStage
from tubeflow.tasks.stages.context import (
    PerJobStage,
    Stage,
    StageContext,
    StageFailure,
    VideoJob,
    WorkerContext,
)
from tubeflow.tasks.stages.detection import (
    ReuseJob,
    StageOutput,
    detect_tubes,
    probe_video,
    relink_videos,
    rescore_videos,
)
from tubeflow.tasks.stages.resource_checks import fetch_backbones, upload_model
from tubeflow.tasks.stages.update_plan import UpdatePlan, batch_by_file, get_stale_stage
from tubeflow.tasks.summary import Summary

logger = logging.getLogger(__name__)

CUE_EVICTION_INTERVAL_S = 5


class StoreRun:
    """The single writer of a store, with the cluster that computes its results."""

    def __init__(self, store: Store, run_config: RunConfig, cluster: Cluster) -> None:
        self.store, self.run_config, self.cluster = store, run_config, cluster
        self.summary = Summary(store.root)
        self._start_time = time.monotonic()
        self._superseded_fingerprints: set[str] = set()
        #: Whether the cues are a cache, which `settings.max_cues_gb` bounds.
        self.evicts_cues = True
        self._next_eviction_time = 0.0
        self._has_updated_videos = False
        #: The videos to compute again, because their files changed. None during that second pass.
        self._replaced_jobs: list[VideoJob] | None = None

    def probe_videos(
        self,
        sources: Sequence[Source],
        box_sources: Mapping[str, BoxSource] | None = None,
        *,
        probe_all: bool = False,
    ) -> list[VideoJob]:
        """Fingerprint videos and read their headers. Starts the workers if there is any work.

        Args:
            sources: The run's videos.
            box_sources: By video name, for the videos that do not use the model's detector.
            probe_all: Whether to also read the unchanged files that have current detections.

        Returns:
            A job for each source, in order.

        Raises:
            ConfigurationError: The workers lack the decoder of the run's settings.
            ClusterError: External workers are unreachable, or cannot read the videos or the model.
        """
        jobs: dict[Source, VideoJob] = {}
        jobs_to_probe, reuse_count = [], 0
        for source in sources:
            stored_record = self.store.records.get(source.video)
            record = stored_record or VideoRecord(source.video)
            path, numbering = escape_invalid_utf8(source.path), source.numbering
            if (record.path, record.numbering) != (path, numbering.method):
                record = replace(record, path=path, numbering=numbering.method)
            box_source = (box_sources or {}).get(source.video, BoxSource())
            jobs[source] = job = VideoJob(source, record, box_source=box_source)
            stale_stage = "detect"
            if not probe_all and is_file_unchanged(source, stored_record):
                stale_stage = get_stale_stage(job, self.run_config)
            if stale_stage == "detect":
                jobs_to_probe.append(job)
            reuse_count += stale_stage in ("link", "score")

        def update_jobs(results: ShardResults[VideoJob, VideoJob]) -> None:
            for job, result in results:
                jobs[job.source] = (
                    result if isinstance(result, VideoJob) else replace(job, failure=result)
                )

        if jobs_to_probe:
            self.cluster.require_decoder(self.run_config.settings.decoder)
        if jobs_to_probe or reuse_count:
            locations = [job.source.path for job in jobs_to_probe]
            paths = sorted({path.parent for path in locations if isinstance(path, Path)})
            if Path(self.run_config.model).is_absolute() and self.cluster.shared_directory:
                paths.append(self.run_config.card.directory)
            self.cluster.start_workers(len(jobs_to_probe) + reuse_count)
            self.cluster.require_paths([path for path in paths if os.access(path, os.R_OK)])
        self.run_stage("Reading", PerJobStage(probe_video, "cpu"), jobs_to_probe, update_jobs)
        return [jobs[source] for source in sources]

    def update_videos(self, jobs: Sequence[VideoJob]) -> None:
        """Recompute each probed video from its first stale stage, and commit the results.

        Other videos that have lost rows are recomputed too, and a video whose file is replaced
        while it is computed is computed once more.

        Raises:
            DiskFullError: The disk became full.
        """
        replaced_jobs: list[VideoJob] = []
        self._has_updated_videos, self._replaced_jobs = True, replaced_jobs
        self._compute_videos([*jobs, *self._create_repair_jobs(jobs)])
        self._replaced_jobs = None
        if replaced_jobs:
            box_sources = {job.source.video: job.box_source for job in replaced_jobs}
            sources = [job.source for job in replaced_jobs]
            self._compute_videos(self.probe_videos(sources, box_sources))
        self._fill_model_digests()
        records = (self.store.records[job.source.video] for job in jobs)
        self.summary.warnings = {r.video: r.warning for r in records if r.warning}

    def create_offline_jobs(self, records: Iterable[VideoRecord]) -> list[VideoJob]:
        """Return jobs for those stale `records` that can be updated without their video files."""
        jobs = [
            VideoJob(record.source, record, box_source=BoxSource(get_boxes_digest(record)))
            for record in records
        ]
        jobs = [job for job in jobs if get_stale_stage(job, self.run_config) in ("link", "score")]
        if jobs:
            self.cluster.start_workers(len(jobs))
        return jobs

    def _create_repair_jobs(self, jobs: Sequence[VideoJob]) -> list[VideoJob]:
        """Return jobs for the videos outside `jobs` whose lost rows can be recomputed."""
        videos = {job.source.video for job in jobs}
        records = [
            record
            for record in self.store.list_lost_records()
            if record.video not in videos and record.model != IMPORTED_MODEL_NAME
        ]
        locations = locate_videos(records)
        sources = [
            apply_stored_numbering(Source(record.video, location), record)
            for record in records
            if (location := locations[record.video])
        ]
        box_sources = load_box_sources(self.store, (source.video for source in sources))
        return [
            *(self.probe_videos(sources, box_sources) if sources else ()),
            *self.create_offline_jobs(record for record in records if not locations[record.video]),
        ]

    def _compute_videos(self, jobs: Sequence[VideoJob]) -> None:
        plan = UpdatePlan.from_jobs(jobs, self.run_config, self.store.records.values())
        context = self.build_stage_context(None if plan.detect or plan.score else ())
        self.run_config.save_settings(self.store)
        self._commit_uncomputed_jobs(plan)
        self.summary.linked += self._reuse_rows(
            "Linking", PerJobStage(partial(relink_videos, context), "cpu"), plan.link, "detections"
        )
        self.summary.rescored += self._reuse_rows(
            "Scoring",
            PerJobStage(partial(rescore_videos, context), "gpu"),
            plan.score,
            "embeddings",
        )
        self.run_stage(
            "Detecting", ConcurrentVideoStage(partial(detect_tubes, context), context), plan.detect,
            self._commit_detected_shard, weights=[job.frame_count for job in plan.detect],
            unit="frames",
        )  # fmt: skip
        if superseded := self._superseded_fingerprints:
            current_fingerprints = {record.fingerprint for record in self.store.records.values()}
            remove_cues(self.store.cues_directory, superseded - current_fingerprints)

    def map_videos[Result](
        self,
        title: str,
        function: Callable[[VideoJob, WorkerContext], Result | StageFailure],
        jobs: Sequence[VideoJob],
    ) -> dict[str, Result]:
        """Apply `function` to probed videos on the GPU workers, without changing any table.

        Returns:
            The results by video name. A failed video is omitted, and added to `summary.failures`.
        """
        results_by_video: dict[str, Result] = {}

        def collect_results(results: ShardResults[VideoJob, Result]) -> None:
            for job, result in results:
                if isinstance(result, StageFailure):
                    self.summary.failures[job.source.video] = result.message
                else:
                    results_by_video[job.source.video] = result

        collect_results([(job, job.failure) for job in jobs if job.failure])
        readable_jobs = [job for job in jobs if not job.failure]
        self.run_stage(
            title, PerJobStage(function, "gpu"), readable_jobs, collect_results,
            weights=[job.frame_count for job in readable_jobs], unit="frames",
        )  # fmt: skip
        return results_by_video

    def run_stage[Job, Result](
        self,
        title: str,
        stage: Stage[Job, Result],
        jobs: Sequence[Job],
        on_results: Callable[[ShardResults[Job, Result]], None],
        *,
        weights: Sequence[int] | None = None,
        unit: WorkUnit = "videos",
        one_job_per_shard: bool = False,
    ) -> None:
        """Call `sharding.run_stage` with this run's cluster and stall timeout."""

        def handle_results(results: ShardResults[Job, Result]) -> None:
            if time.monotonic() > self._next_eviction_time:
                self._evict_cues()
            on_results(results)

        run_stage(
            self.cluster, title, stage, jobs, handle_results,
            stall_timeout_s=self.run_config.settings.stall_s, weights=weights, unit=unit,
            one_job_per_shard=one_job_per_shard,
        )  # fmt: skip

    def build_stage_context(self, backbone_names: Sequence[str] | None = None) -> StageContext:
        """Fetch the backbones, by default the model's, so that workers need no network access."""
        if backbone_names is None:
            backbone_names = self.run_config.architecture.backbones
        root, directory = self.store.root, self.cluster.shared_directory
        backbones = fetch_backbones(
            backbone_names, root if self.cluster.scheduler_address else None
        )
        needs_upload = not directory and Path(self.run_config.model).is_absolute()
        model_location = upload_model(self.run_config.card, root) if needs_upload else None
        return StageContext(self.run_config, directory, backbones, root, model_location)

    def require_shared_directory(self) -> None:
        """Raise ConfigurationError unless the workers share the store's `local_directory`."""
        if not self.cluster.shared_directory:
            raise ConfigurationError(
                "With --scheduler, training and classification need a --store directory that "
                f"every worker mounts; got {self.store.root}."
            )

    def finish_run(self) -> Summary:
        """Publish the failures, and log and return the summary."""
        self._evict_cues()
        for record in self.store.list_lost_records() if self._has_updated_videos else ():
            cause = f" {record.error}" if record.error else ""
            self.summary.failures[record.video] = describe_lost_rows(record) + cause
        self.summary.wall_s = time.monotonic() - self._start_time
        record_failures(self.summary.failures | self.summary.known_failures)
        logger.info(str(self.summary))
        return self.summary

    def _evict_cues(self) -> None:
        if self.evicts_cues:
            evict_cues(self.store.cues_directory, self.run_config.settings.max_cues_gb * 1e9)
        self._next_eviction_time = time.monotonic() + CUE_EVICTION_INTERVAL_S

    def _commit_uncomputed_jobs(self, plan: UpdatePlan) -> None:
        """Count the jobs that need no worker, and commit those of their records that changed."""
        records = [job.record for job in plan.known_failures]
        self.summary.known_failures |= {record.video: record.error or "" for record in records}
        records += [self._record_failure(job, failure) for job, failure in plan.failures]
        for job in plan.unchanged:
            records.append(
                job.record if job.record.status == "done" else mark_succeeded(job.record)
            )
            self.summary.unchanged += 1
            self.summary.outdated += self.run_config.is_outdated(job.record)
        stored_records = self.store.records
        self._commit_results([VideoResult(r) for r in records if r != stored_records.get(r.video)])

    def _fill_model_digests(self) -> None:
        """Record which model scored the rows of store format 1."""
        self._commit_results([
            VideoResult(replace(record, model_digest=digest))
            for record in self.store.records.values()
            if record.detections_key
            and not record.model_digest
            and (digest := self.run_config.find_model_digest(record))
        ])  # fmt: skip

    def _reuse_rows(
        self,
        title: str,
        stage: Stage[Sequence[ReuseJob], list[StageOutput]],
        jobs: Sequence[ReuseJob],
        table_name: str,
    ) -> int:
        """Run a stage that reads a stored table, and return the number of finished videos."""
        finished_counts = []

        def commit_shard(results: ShardResults[Sequence[ReuseJob], list[StageOutput]]) -> None:
            outputs: ShardResults[VideoJob, StageOutput] = [
                (job.target, result if isinstance(result, StageFailure) else result[index])
                for batch, result in results
                for index, job in enumerate(batch)
            ]
            finished_counts.append(len(self._commit_outputs(outputs)))

        batches = batch_by_file(jobs, table_name, MAX_SHARD_VIDEOS)
        self.run_stage(title, stage, batches, commit_shard, weights=list(map(len, batches)))
        return sum(finished_counts)

    def _commit_detected_shard(self, results: ShardResults[VideoJob, StageOutput]) -> None:
        outputs: ShardResults[VideoJob, StageOutput] = []
        for job, output in results:
            if is_file_unchanged(job.source, job.record):
                outputs.append((job, output))
            elif self._replaced_jobs is not None:
                self._replaced_jobs.append(job)
            else:
                outputs.append((job, StageFailure("The file keeps changing. Run again later.")))
        records = self._commit_outputs(outputs)
        self.summary.computed += len(records)
        self.summary.frames += sum(record.frames for record in records)

    def _commit_outputs(self, outputs: ShardResults[VideoJob, StageOutput]) -> list[VideoRecord]:
        """Commit a shard, and return the records of the videos that succeeded."""
        results = []
        for job, output in outputs:
            if isinstance(output, StageFailure):
                results.append(VideoResult(self._record_failure(job, output)))
                continue
            results.append(output.result)
            self.summary.stage_seconds += Counter(output.stage_seconds)
            stored_record = self.store.records.get(job.source.video)
            if stored_record and stored_record.fingerprint != job.record.fingerprint:
                self._superseded_fingerprints.add(stored_record.fingerprint)
        self._commit_results(results)
        return [result.record for result in results if result.tubes is not None]

    def _commit_results(self, results: list[VideoResult]) -> None:
        if results:
            self.store.commit_results(results)
            self.summary.changed = True

    def _record_failure(self, job: VideoJob, failure: StageFailure) -> VideoRecord:
        self.summary.failures[job.source.video] = failure.message
        key = self.run_config.compute_failure_key(job.record) if failure.is_permanent else ""
        return job.record.mark_failed(failure.message, key)


@contextmanager
def open_store_run(
    store_directory: Location,
    select_config: Callable[[Store], RunConfig],
    worker_count: int | None,
    scheduler_address: str | None,
) -> Iterator[StoreRun]:
    """Lock a store for a run. On exit, stop the workers and release the lock.

    Args:
        store_directory: The store, which is created if necessary.
        select_config: Returns the run's configuration, given the locked store.
        worker_count: Maximum number of local workers. By default one per GPU or core.
        scheduler_address: An external Dask scheduler to use instead of local workers.

    Raises:
        StoreError: Another run holds the lock, or the directory is not a usable store.
    """
    with (
        Store.open_for_writing(store_directory) as store,
        Cluster(
            None if scheduler_address and isinstance(store.root, Url) else store.local_directory,
            worker_count, scheduler_address,
        ) as cluster,
    ):  # fmt: skip
        run_config = select_config(store)
        if run_config.setting_overrides:
            logger.info("Settings: %s", " ".join(run_config.setting_overrides))
        yield StoreRun(store, run_config, cluster)
