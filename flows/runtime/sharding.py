"""Distribution of a stage's jobs over the cluster: sharding, progress and crash recovery."""

import heapq
import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from functools import partial
from itertools import accumulate
from typing import Literal

from rich import progress

from tubeflow.flows.runtime.dask_cluster import Cluster, WorkerLostError
from tubeflow.flows.runtime.run_recording import run_as_task
from tubeflow.tasks.stages.concurrent_stage import ConcurrentVideoStage
from tubeflow.tasks.stages.context import MAX_CRASHES_PER_JOB, Stage, StageFailure

logger = logging.getLogger(__name__)

# The shard size bounds the work that is lost when a process is killed.
MAX_CPU_SHARD_FRAMES = 1_000
MAX_GPU_SHARD_FRAMES = 10_000
MAX_SHARD_VIDEOS = 500
# A shard of concurrent videos ends with few in flight, so it is large: about a minute of an H100.
MAX_CONCURRENT_SHARD_FRAMES = 150_000
MIN_CONCURRENT_SHARD_VIDEOS = 32

type WorkUnit = Literal["videos", "frames", "steps"]
type ShardResults[Job, Result] = list[tuple[Job, Result | StageFailure]]


def split_into_shards(
    weights: Sequence[int], worker_count: int, max_weight: int
) -> list[list[int]]:
    """Group jobs into shards so that the workers finish at about the same time.

    Jobs above `max_weight` come first, and the last shards decrease in size. The other jobs keep
    their order, in which the videos of a shard share the store's files.

    Args:
        weights: The cost of each job, such as its frame count.
        worker_count: The number of shards that run concurrently.
        max_weight: Maximum total weight of a shard with more than one job.

    Returns:
        The job indices of each shard, in submission order.
    """
    order = sorted(range(len(weights)), key=lambda index: -max(weights[index], max_weight))
    suffix_weights = accumulate(weights[index] for index in reversed(order))
    tail_length = sum(weight <= 3 * worker_count * max_weight for weight in suffix_weights)
    tail_start = len(order) - tail_length
    order[tail_start:] = sorted(order[tail_start:], key=lambda index: -weights[index])
    shards: list[list[int]] = []
    remaining_weight, capacity = sum(weights), 0.0
    for index in order:
        if not shards or weights[index] > capacity:
            shards.append([])
            capacity = min(remaining_weight / (2 * worker_count), max_weight)
        shards[-1].append(index)
        capacity -= weights[index]
        remaining_weight -= weights[index]
    return shards


def split_into_concurrent_shards(weights: Sequence[int], worker_count: int) -> list[list[int]]:
    """Group jobs into shards of about equal weight, for workers that run a shard's jobs at once.

    Args:
        weights: The frame count of each job.
        worker_count: The number of shards that run concurrently.

    Returns:
        The job indices of each shard, from its longest job to its shortest.
    """
    round_count = min(
        math.ceil(sum(weights) / (worker_count * MAX_CONCURRENT_SHARD_FRAMES)),
        max(len(weights) // (worker_count * MIN_CONCURRENT_SHARD_VIDEOS), 1),
    )
    shards: list[list[int]] = [[] for _ in range(min(round_count * worker_count, len(weights)))]
    totals = [(0, shard_index) for shard_index in range(len(shards))]
    for index in sorted(range(len(weights)), key=lambda index: -weights[index]):
        total, shard_index = totals[0]
        shards[shard_index].append(index)
        heapq.heapreplace(totals, (total + weights[index], shard_index))
    return shards


def run_stage[Job, Result](
    cluster: Cluster,
    title: str,
    stage: Stage[Job, Result],
    jobs: Sequence[Job],
    on_results: Callable[[ShardResults[Job, Result]], None],
    *,
    stall_timeout_s: float,
    weights: Sequence[int] | None = None,
    unit: WorkUnit = "videos",
    one_job_per_shard: bool = False,
) -> None:
    """Run a stage on every job, with one Prefect task per shard.

    The traceback of an unexpected exception in a worker is logged at ERROR, once per location.

    Args:
        cluster: A cluster whose workers have been started.
        title: The name of the progress bar and of the Prefect tasks.
        stage: The stage to run. Its `resource` selects the workers.
        jobs: The stage's inputs.
        on_results: Receives each shard's jobs with their results, never concurrently. It runs
            inside the shard's task, which bounds the number of results in memory.
        stall_timeout_s: Seconds without progress after which a job counts as stalled.
        weights: The cost of each job in `unit`. By default 1.
        unit: The unit of `weights` and of the stage's progress reports.
        one_job_per_shard: Whether to run each job as a separate shard.

    Raises:
        ClusterError: The scheduler is unreachable, or has no worker.
        Exception: One of the `FATAL_ERRORS` of `tasks.stages.context`, raised in a worker.
    """
    if not jobs:
        return
    job_weights = [max(weight, 1) for weight in weights or [1] * len(jobs)]
    max_frames = MAX_GPU_SHARD_FRAMES if cluster.has_gpu else MAX_CPU_SHARD_FRAMES
    max_weight = 0 if one_job_per_shard else MAX_SHARD_VIDEOS if unit == "videos" else max_frames
    worker_count = cluster.count_workers(stage.resource)
    progress_bar = create_progress_bar(unit)
    progress_task = progress_bar.add_task(title, total=sum(job_weights))
    results_lock = threading.Lock()
    logged_stacks: set[str] = set()

    def process_shard(job_indices: list[int]) -> None:
        displayed_count, shard_weight = 0, sum(job_weights[index] for index in job_indices)

        def update_progress(completed_count: int) -> None:
            nonlocal displayed_count
            progress_bar.advance(
                progress_task, min(completed_count, shard_weight) - displayed_count
            )
            displayed_count = min(completed_count, shard_weight)

        def run_jobs(attempted_jobs: list[Job]) -> list[Result | StageFailure]:
            return cluster.run_shard(
                stage, attempted_jobs, stall_timeout_s=stall_timeout_s, on_progress=update_progress
            )

        shard_jobs = [jobs[index] for index in job_indices]
        results = _retry_crashed_jobs(run_jobs, shard_jobs, stall_timeout_s)
        with results_lock:
            _log_new_tracebacks(title, results, logged_stacks)
            on_results(list(zip(shard_jobs, results, strict=True)))
        update_progress(shard_weight)

    if cluster.has_gpu and isinstance(stage, ConcurrentVideoStage):
        shards = split_into_concurrent_shards(job_weights, worker_count)
    else:
        shards = split_into_shards(job_weights, worker_count, max_weight)
    # With twice as many tasks as workers, no worker is idle while a shard is being committed.
    with progress_bar, ThreadPoolExecutor(2 * worker_count) as executor:
        try:
            futures = [
                executor.submit(
                    copy_context().run,
                    run_as_task,
                    f"{title} {number}",
                    partial(process_shard, shard),
                )
                for number, shard in enumerate(shards, 1)
            ]
            for future in as_completed(futures):
                future.result()
        except BaseException:
            executor.shutdown(wait=False, cancel_futures=True)
            cluster.cancel_shards()
            raise


def create_progress_bar(unit: str) -> progress.Progress:
    """Create a transient progress bar that counts `unit`. It is disabled outside a terminal."""
    progress_bar = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn(unit),
        progress.TimeRemainingColumn(),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=300,
    )
    progress_bar.disable = not progress_bar.console.is_terminal
    return progress_bar


def _retry_crashed_jobs[Job, Result](
    run_jobs: Callable[[list[Job]], list[Result | StageFailure]],
    jobs: list[Job],
    stall_timeout_s: float,
    crash_count: int = 0,
) -> list[Result | StageFailure]:
    """Retry each job separately if the worker dies. One crash can have an external cause."""
    try:
        return run_jobs(jobs)
    except WorkerLostError as error:
        if len(jobs) > 1:
            return [_retry_crashed_jobs(run_jobs, [job], stall_timeout_s)[0] for job in jobs]
        if error.has_stalled or crash_count + 1 == MAX_CRASHES_PER_JOB:
            return [StageFailure.from_lost_worker(error.has_stalled, stall_timeout_s)]
        return _retry_crashed_jobs(run_jobs, jobs, stall_timeout_s, crash_count + 1)


def _log_new_tracebacks(title: str, results: Sequence[object], logged_stacks: set[str]) -> None:
    """Log each traceback whose frames are new. One bug can fail thousands of videos."""
    for result in results:
        if isinstance(result, StageFailure) and result.traceback:
            lines = result.traceback.splitlines()
            stack = "\n".join(line for line in lines if line.startswith("  File "))
            if stack not in logged_stacks:
                logged_stacks.add(stack)
                logger.error("%s: unexpected exception in a worker.\n%s", title, result.traceback)
