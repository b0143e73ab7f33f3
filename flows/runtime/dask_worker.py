"""The code that runs inside a Dask worker: one shard at a time, under a watchdog."""

import faulthandler
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dask.system import CPU_COUNT
from distributed import get_worker
from distributed.system import MEMORY_LIMIT

from tubeflow.storage.atomic_write import translate_disk_full_error
from tubeflow.storage.download_cache import download_heartbeat
from tubeflow.tasks.stages.context import Stage, StageFailure, WorkerContext

HEARTBEAT_INTERVAL_S = 0.5
# The fraction of a worker's memory that its child processes may use.
_MEMORY_FRACTION = 0.5

# The watchdog and the model are per process, regardless of the worker's thread count.
_shard_lock = threading.Lock()


def run_shard[Job, Result](
    stage: Stage[Job, Result],
    jobs: Sequence[Job],
    progress_topic: str,
    shard_id: str,
    stall_timeout_s: float,
    watchdog_log_path: Path | None,
) -> list[Result | StageFailure]:
    """Run a stage on one shard in the current Dask worker.

    Args:
        stage: The stage to run.
        jobs: The shard's jobs.
        progress_topic: The Dask event topic that receives `(shard_id, completed_count)`.
        shard_id: Identifies the shard in progress events.
        stall_timeout_s: The process exits after this many seconds without a progress report.
        watchdog_log_path: The file that receives the stack traces of a stalled process, if any.

    Returns:
        A result or a failure for each job, in order.
    """
    dask_worker = get_worker()
    completed_count, last_heartbeat_time = 0, 0.0

    def report_progress(increment: int) -> None:
        nonlocal completed_count, last_heartbeat_time
        completed_count += increment
        if time.monotonic() - last_heartbeat_time > min(HEARTBEAT_INTERVAL_S, stall_timeout_s / 10):
            last_heartbeat_time = time.monotonic()
            reset_watchdog()
            dask_worker.log_event(progress_topic, (shard_id, completed_count))

    has_gpu = "GPU" in dask_worker.state.total_resources
    thread_count = dask_worker.state.nthreads
    # A machine's workers share its memory as they share its cores.
    memory_bytes = dask_worker.memory_manager.memory_limit or (
        MEMORY_LIMIT * min(thread_count / CPU_COUNT, 1)
    )
    worker = WorkerContext(
        thread_count, has_gpu, report_progress, memory_bytes=_MEMORY_FRACTION * memory_bytes
    )
    with _shard_lock, _start_watchdog(stall_timeout_s, watchdog_log_path) as reset_watchdog:
        download_heartbeat.set(lambda: report_progress(0))
        return stage.run_jobs(jobs, worker)


def find_unreadable_path(paths: Sequence[str]) -> str | None:
    """Return the first of `paths` that this process cannot read, or None."""
    return next((path for path in paths if not os.access(path, os.R_OK)), None)


@contextmanager
def _start_watchdog(timeout_s: float, log_path: Path | None) -> Iterator[Callable[[], None]]:
    """Exit the process unless the yielded function is called at least every `timeout_s` seconds.

    Only an exit interrupts native code, and the nanny then starts a new worker. faulthandler's
    timer is a C thread that does not need the GIL. By its output in `log_path`, the driver
    distinguishes a stall from a crash.
    """
    path = log_path or Path(os.devnull)
    with translate_disk_full_error(path.parent), path.open("w") as log_file:

        def reset_timer() -> None:
            faulthandler.dump_traceback_later(timeout_s, file=log_file, exit=True)

        try:
            reset_timer()
            yield reset_timer
        finally:
            faulthandler.cancel_dump_traceback_later()
            if log_path:
                log_path.unlink(missing_ok=True)
