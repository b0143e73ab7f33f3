"""Decides from which stage each video of a run is recomputed, and batches the jobs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Self

from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.tasks.config.run_config import RunConfig, StaleStage, index_records_by_key
from tubeflow.tasks.stages.context import StageFailure, VideoJob
from tubeflow.tasks.stages.detection import ReuseJob


@dataclass
class UpdatePlan:
    """A run's jobs, by what happens to them. The stages must run in the order of the fields."""

    known_failures: list[VideoJob] = field(default_factory=list)
    failures: list[tuple[VideoJob, StageFailure]] = field(default_factory=list)
    unchanged: list[VideoJob] = field(default_factory=list)
    link: list[ReuseJob] = field(default_factory=list)
    score: list[ReuseJob] = field(default_factory=list)
    detect: list[VideoJob] = field(default_factory=list)

    @classmethod
    def from_jobs(
        cls, jobs: Iterable[VideoJob], run_config: RunConfig, stored_records: Iterable[VideoRecord]
    ) -> Self:
        """Plan probed jobs. A video can reuse the rows of any of `stored_records`."""
        plan, records_by_key = cls(), index_records_by_key(stored_records)
        reuse_jobs: list[tuple[str, ReuseJob]] = []
        for job in jobs:
            stage = get_stale_stage(job, run_config)
            if stage == "known_failure":
                plan.known_failures.append(job)
            elif job.failure:
                plan.failures.append((job, job.failure))
            elif stage == "none":
                plan.unchanged.append(job)
            elif stage != "detect":
                reuse_jobs.append((stage, ReuseJob(job, job.record)))
            elif match := run_config.find_reusable_rows(
                job.record, job.source.numbering.frame_count, records_by_key, job.box_source.digest
            ):
                reuse_jobs.append((match[0], ReuseJob(job, match[1])))
            else:
                plan._add_detect_job(job)
        # Rows that this run overwrites cannot be copied, as when two files have swapped contents.
        overwritten = {job.record.video for job in plan.detect}
        overwritten |= {job.target.record.video for _, job in reuse_jobs if job.is_copy}
        for stage_name, reuse_job in reuse_jobs:
            if reuse_job.origin.video in overwritten:
                plan._add_detect_job(reuse_job.target)
            else:
                (plan.link if stage_name == "link" else plan.score).append(reuse_job)
        return plan

    def _add_detect_job(self, job: VideoJob) -> None:
        if job.box_source.error:
            self.failures.append((job, StageFailure(job.box_source.error)))
        else:
            self.detect.append(job)


def get_stale_stage(job: VideoJob, run_config: RunConfig) -> StaleStage:
    """Return the first stage to rerun for a job, given its own stored rows."""
    frame_limit = job.source.numbering.frame_count
    return run_config.get_first_stale_stage(job.record, frame_limit, job.box_source.digest)


def batch_by_file(
    jobs: Iterable[ReuseJob], table_name: str, max_batch_size: int
) -> list[Sequence[ReuseJob]]:
    """Group jobs whose rows of a table are in one file, which also bounds a batch's memory."""
    groups = defaultdict(list)
    for job in jobs:
        groups[getattr(job.origin, f"{table_name}_file") or ""].append(job)
    return [batch for name in sorted(groups) for batch in batched(groups[name], max_batch_size)]
