"""Many videos in flight on one GPU worker.

The worker's process owns the GPU, and runs each network on batches from all videos. Everything
else takes the GIL for most of its time, so it runs in one `VideoProcess` for each core.
"""

import pickle
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from traceback import format_exc
from typing import TYPE_CHECKING, Any, ClassVar

from tubeflow.tasks.stages.context import (
    PerJobStage,
    Resource,
    StageContext,
    StageFailure,
    VideoJob,
    WorkerContext,
    load_worker_model,
)
from tubeflow.tasks.stages.socket_messages import receive_message, send_message
from tubeflow.tasks.stages.video_process import VideoProcess

if TYPE_CHECKING:
    from tubeflow.tasks.inference.network_server import NetworkServer

VIDEOS_PER_PROCESS = 12
#: The fraction of the cores that is left to the worker's own process.
SERVER_CORE_FRACTION = 0.2
_PROCESS_BYTES = 2**30
# A video in flight holds sampled frames with their cues, and this many decoded frames.
_VIDEO_BYTES, _DECODED_FRAME_COUNT, _BYTES_PER_PIXEL = 100 * 2**20, 80, 1.5
_MAX_HEARTBEAT_INTERVAL_S = 0.5
#: A new process has this long for its imports before the stall timeout applies.
_STARTUP_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class ConcurrentVideoStage[Result]:
    """A `PerJobStage` that runs a shard's videos concurrently on a worker with a GPU.

    `run_job` must get its networks from `load_worker_model`, and be importable by name.
    """

    run_job: Callable[[VideoJob, WorkerContext], Result | StageFailure]
    context: StageContext
    resource: ClassVar[Resource] = "gpu"

    def run_jobs(
        self, jobs: Sequence[VideoJob], worker: WorkerContext
    ) -> list[Result | StageFailure]:
        """Return each job's result. An exception, a crash or a stall fails only its video."""
        stage = PerJobStage(self.run_job, self.resource)
        if not worker.has_gpu or len(jobs) == 1:
            return stage.run_jobs(jobs, worker)
        stall_timeout_s = self.context.run_config.settings.stall_s
        server = VIDEO_POOL.get_server(self.context, worker)
        shard = _ShardRun(stage, jobs, server, worker.report_progress, stall_timeout_s)
        process_count, thread_count = plan_concurrency(jobs, worker)
        lost_jobs = shard.run_jobs(range(len(jobs)), process_count, thread_count)
        # Any video of a process may have ended it, so each is retried in a process of its own.
        for index, has_stalled in shard.run_jobs(sorted(lost_jobs), process_count, 1).items():
            shard.results[index] = StageFailure.from_lost_worker(has_stalled, stall_timeout_s)
        return [shard.results[index] for index in range(len(jobs))]


def plan_concurrency(jobs: Sequence[VideoJob], worker: WorkerContext) -> tuple[int, int]:
    """Return the number of processes, and of videos in each, that the cores and memory allow."""
    pixel_count = max((job.info.width * job.info.height for job in jobs if job.info), default=0)
    video_bytes = _VIDEO_BYTES + _DECODED_FRAME_COUNT * _BYTES_PER_PIXEL * pixel_count
    core_count = round(worker.thread_count * (1 - SERVER_CORE_FRACTION))
    process_count = max(min(core_count, worker.memory_bytes / (_PROCESS_BYTES + video_bytes)), 1)
    video_count = (worker.memory_bytes / int(process_count) - _PROCESS_BYTES) / video_bytes
    return int(process_count), int(max(min(video_count, VIDEOS_PER_PROCESS), 1))


class VideoPool:
    """The network server and the child processes of a worker, which last from shard to shard."""

    def __init__(self) -> None:
        self.server: NetworkServer | None = None
        self.processes: list[VideoProcess] = []

    def get_server(self, context: StageContext, worker: WorkerContext) -> "NetworkServer":
        """Return the server of the run's model."""
        from tubeflow.tasks.inference.network_server import NetworkServer

        components = load_worker_model(context, worker)
        if self.server is None or self.server.components is not components:
            self.close()
            self.server = NetworkServer(components)
        return self.server

    def get_processes(self, count: int) -> list[VideoProcess]:
        """Return `count` processes, replacing those that have ended."""
        for process in [process for process in self.processes if not process.is_alive]:
            self.processes.remove(process)
            process.close()
        while len(self.processes) < count:
            self.processes.append(VideoProcess(VIDEOS_PER_PROCESS))
        return self.processes[:count]

    def close(self) -> None:
        """Stop the server and the processes."""
        while self.processes:
            self.processes.pop().close()
        if self.server:
            self.server.close()
        self.server = None


VIDEO_POOL = VideoPool()


class _ShardRun:
    """Feeds a shard's jobs to the processes, with one thread here for each of their threads."""

    def __init__(
        self,
        stage: PerJobStage[VideoJob, Any],
        jobs: Sequence[VideoJob],
        server: "NetworkServer",
        report_progress: Callable[[int], None],
        stall_timeout_s: float,
    ) -> None:
        self.results: dict[int, Any] = {}
        self._stage, self._jobs, self._server = stage, jobs, server
        self._report_progress, self._stall_timeout_s = report_progress, stall_timeout_s
        self._heartbeat_interval_s = min(_MAX_HEARTBEAT_INTERVAL_S, stall_timeout_s / 10)
        self._lock = threading.Lock()
        self._pending: deque[int] = deque()
        self._lost_jobs: dict[int, bool] = {}
        #: The videos whose next message is due. A video that waits for a network has no deadline.
        self._deadlines: dict[socket.socket, tuple[float, VideoProcess]] = {}
        self._increments: deque[int] = deque()

    def run_jobs(
        self, indices: Sequence[int], process_count: int, thread_count: int
    ) -> dict[int, bool]:
        """Add to `results`. Return, for each job whose process ended, whether that had stalled."""
        self._pending, self._lost_jobs = deque(indices), {}
        while self._pending:  # This repeats only if every process has ended.
            processes = VIDEO_POOL.get_processes(min(process_count, len(self._pending)))
            slots = [(x, x.connections[index]) for index in range(thread_count) for x in processes]
            del slots[len(self._pending) :]
            with ThreadPoolExecutor(len(slots)) as pool:
                try:
                    running = {pool.submit(self._feed_jobs, *slot) for slot in slots}
                    while running:
                        done, running = wait(running, self._heartbeat_interval_s, FIRST_EXCEPTION)
                        for future in done:
                            future.result()
                        self._check_progress()
                except BaseException:
                    for process in processes:
                        process.kill()
                    raise
        return self._lost_jobs

    def _check_progress(self) -> None:
        deadlines = list(self._deadlines.copy().values())
        for deadline, process in deadlines:
            if time.monotonic() > deadline:
                process.has_stalled = True
                process.kill()
        # If every video waits for the GPU, only the worker's own stall timeout can end that.
        if increments := [self._increments.popleft() for _ in range(len(self._increments))]:
            self._report_progress(sum(increments))
        elif deadlines:
            self._report_progress(0)

    def _feed_jobs(self, process: VideoProcess, connection: socket.socket) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    return
                index = self._pending.popleft()
            try:
                with self._server.register_video():
                    self.results[index] = self._serve_job(process, connection, self._jobs[index])
            except ConnectionError:
                process.kill()
                self._lost_jobs[index] = process.has_stalled
                return
            finally:
                self._deadlines.pop(connection, None)

    def _serve_job(self, process: VideoProcess, connection: socket.socket, job: VideoJob) -> Any:
        reply: object = self._stage, job, self._server.solves_flow, self._heartbeat_interval_s
        while True:
            start_time = time.monotonic()
            if not process.is_ready:
                start_time = max(start_time, process.start_time + _STARTUP_TIMEOUT_S)
            self._deadlines[connection] = start_time + self._stall_timeout_s, process
            if reply is not None:
                send_message(connection, reply)
            kind, value = receive_message(connection)
            del self._deadlines[connection]
            process.is_ready, reply = True, None
            self._increments.append(value if kind == "progress" else 0)
            if kind == "result":
                return value
            if kind == "error":
                raise value
            if kind == "request":
                try:
                    reply = self._server.handle_request(*value)
                except Exception as error:
                    reply = _make_picklable(error)


def _make_picklable(error: Exception) -> Exception:
    """Return a copy of a network's exception for the video's process, with its traceback."""
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(format_exc())
    return error
