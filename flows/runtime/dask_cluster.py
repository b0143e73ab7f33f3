"""A local or external Dask cluster that runs one shard at a time on each worker.

A shard is pinned to its worker. When a worker dies, the cause is therefore exactly one shard, and
Dask does not reschedule that shard on another worker. Dask is imported only when workers start.
"""

import importlib.metadata
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from tubeflow.errors import ClusterError, ConfigurationError
from tubeflow.flows.runtime.run_recording import start_flow_run
from tubeflow.storage.atomic_write import TEMPORARY_PREFIX
from tubeflow.storage.video import validate_decoder
from tubeflow.tasks.stages.context import Resource, Stage, StageFailure

logger = logging.getLogger(__name__)

WORKER_TIMEOUT_S = 120
POLL_INTERVAL_S = 0.5
_SCHEDULER_LOST_MESSAGE = "The connection to the Dask scheduler was lost. Run again to resume."


class WorkerLostError(Exception):
    """A worker died while running a shard. `has_stalled` means that its watchdog ended it."""

    def __init__(self, has_stalled: bool) -> None:
        self.has_stalled = has_stalled


class Cluster:
    """The workers of one run. No process or connection exists before `start_workers`.

    Args:
        shared_directory: A directory that external workers must see at the same path, if any.
        worker_count: Maximum number of local workers. By default one per GPU or core.
        scheduler_address: An external Dask scheduler to use instead of local workers.

    Raises:
        ConfigurationError: `worker_count` is below 1, or is given with `scheduler_address`.
    """

    def __init__(
        self,
        shared_directory: Path | None,
        worker_count: int | None = None,
        scheduler_address: str | None = None,
    ) -> None:
        if worker_count is not None and (scheduler_address or worker_count < 1):
            raise ConfigurationError(
                f"--workers must be at least 1 and cannot be combined with --scheduler; got "
                f"workers={worker_count}, scheduler={scheduler_address!r}."
            )
        self.shared_directory, self.scheduler_address = shared_directory, scheduler_address
        self.has_gpu = False
        self._requested_worker_count = worker_count
        self._exit_stack = ExitStack()
        self._client: Any = None
        self._progress_topic = f"tubeflow-{uuid.uuid4().hex}"
        self._progress_callbacks: dict[str, Callable[[int], None]] = {}
        self._state_changed = threading.Condition()
        self._has_gpu_by_worker: dict[str, bool] = {}
        self._busy_workers: set[str] = set()
        self._last_poll_time = 0.0
        self._required_paths: list[Path] = []
        self._required_decoder: str | None = None
        self._is_cancelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the local workers, or disconnect from the external ones."""
        self.cancel_shards()
        self._exit_stack.close()

    def start_workers(self, job_count: int) -> None:
        """Start at most `job_count` local workers, or connect to the external ones, once.

        Raises:
            ClusterError: The scheduler is unreachable, or a worker has another version.
            ConfigurationError: An external worker lacks the required decoder.
        """
        if self._client:
            return
        start_flow_run()
        if self.scheduler_address:
            self._connect_to_scheduler(self.scheduler_address)
        else:
            from tubeflow.flows.runtime.local_cluster import open_local_cluster

            local_cluster = open_local_cluster(self._requested_worker_count, job_count)
            with ThreadPoolExecutor(1) as pool:  # Ctrl-C must not interrupt the construction
                self._client = pool.submit(self._exit_stack.enter_context, local_cluster).result()
        self._client.subscribe_topic(self._progress_topic, self._dispatch_progress_event)
        with self._lease_worker("cpu"):
            self.has_gpu = any(self._has_gpu_by_worker.values())
        if self.scheduler_address and not self.has_gpu:
            logger.info("No worker offers a GPU (dask worker --resources GPU=1), so CPUs are used.")

    def require_paths(self, paths: Sequence[Path]) -> None:
        """Require external workers, including those that join later, to be able to read `paths`.

        Raises:
            ClusterError: A connected worker cannot read one of them.
        """
        with self._state_changed:
            self._required_paths += paths
            self._validate_external_workers(sorted(self._has_gpu_by_worker))

    def require_decoder(self, decoder: str) -> None:
        """Require every worker to have `decoder`. It can be called before `start_workers`.

        Raises:
            ConfigurationError: The local environment or a connected external worker lacks it.
        """
        if not self.scheduler_address:
            validate_decoder(decoder)
        with self._state_changed:
            self._required_decoder = decoder
            self._validate_external_workers(sorted(self._has_gpu_by_worker))

    def cancel_shards(self) -> None:
        """Make every waiting or running call of `run_shard` raise InterruptedError."""
        with self._state_changed:
            self._is_cancelled = True
            self._state_changed.notify_all()

    def count_workers(self, resource: Resource) -> int:
        """Return how many shards that need `resource` can run concurrently, at least 1."""
        with self._state_changed:
            return max(len(self._find_eligible_workers(resource)), 1)

    def run_shard[Job, Result](
        self,
        stage: Stage[Job, Result],
        jobs: Sequence[Job],
        *,
        stall_timeout_s: float,
        on_progress: Callable[[int], None],
    ) -> list[Result | StageFailure]:
        """Run a shard on the next idle worker. A "gpu" stage uses CPUs if no worker has a GPU.

        Args:
            stage: The stage to run.
            jobs: The shard's jobs.
            stall_timeout_s: Seconds without progress after which the worker exits.
            on_progress: Receives the shard's cumulative count of completed units.

        Returns:
            A result or a failure for each job, in order.

        Raises:
            WorkerLostError: The worker crashed or stalled.
            ClusterError: The scheduler is unreachable, or has no worker.
        """
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        from tubeflow.flows.runtime.dask_worker import run_shard

        shard_id = uuid.uuid4().hex
        # Without a shared directory, a stall is reported as a crash.
        log_name = f"{TEMPORARY_PREFIX}{shard_id}"
        watchdog_log_path = self.shared_directory and self.shared_directory / log_name
        arguments = self._progress_topic, shard_id, stall_timeout_s, watchdog_log_path
        with self._lease_worker(stage.resource) as worker_address:
            self._progress_callbacks[shard_id] = on_progress
            future = self._client.submit(
                partial(run_shard, stage, jobs, *arguments),
                key=f"tubeflow-{shard_id}",
                workers=[worker_address],
                resources={"GPU": 1} if stage.resource == "gpu" and self.has_gpu else None,
            )
            try:
                with suppress(KilledWorker):
                    while worker_address in self._poll_workers():
                        with suppress(TimeoutError):
                            future.exception(timeout=POLL_INTERVAL_S)
                            # The worker can still die before the result is transferred.
                            return future.result(WORKER_TIMEOUT_S)
                self._last_poll_time = 0
                raise WorkerLostError(_has_content(watchdog_log_path))
            except (CancelledError, CommClosedError) as error:
                raise ClusterError(_SCHEDULER_LOST_MESSAGE) from error
            finally:
                del self._progress_callbacks[shard_id]
                future.release()
                if watchdog_log_path:
                    watchdog_log_path.unlink(missing_ok=True)

    def _dispatch_progress_event(self, event: tuple[float, tuple[str, int]]) -> None:
        _, (shard_id, completed_count) = event
        if callback := self._progress_callbacks.get(shard_id):
            callback(completed_count)

    def _connect_to_scheduler(self, address: str) -> None:
        from distributed import Client

        try:
            client = Client(address, set_as_default=False, timeout=10)
        except (OSError, ValueError) as error:
            raise ClusterError(
                f"Cannot connect to a Dask scheduler at {address}. Start it, or omit --scheduler."
            ) from error
        self._client = self._exit_stack.enter_context(client)
        try:
            version = client.run_on_scheduler(importlib.metadata.version, "tubeflow")
        except ImportError as error:
            version = error
        _validate_version("The scheduler", version)
        if not self.shared_directory:
            return
        # A new file distinguishes the shared directory from another one with the same path.
        marker_path = self.shared_directory / f"{TEMPORARY_PREFIX}{self._progress_topic}"
        marker_path.touch()
        self._exit_stack.callback(marker_path.unlink, missing_ok=True)
        self._required_paths.insert(0, marker_path)

    def _validate_external_workers(self, addresses: list[str]) -> None:
        """Check the version first, since the other checks run this package's code."""
        if not (self.scheduler_address and addresses):
            return
        from tubeflow.flows.runtime.dask_worker import find_unreadable_path

        run_on_workers = partial(self._client.run, workers=addresses, on_error="return")
        for address, version in run_on_workers(importlib.metadata.version, "tubeflow").items():
            _validate_version(f"Worker {address}", version)
        required_paths = list(map(str, self._required_paths))
        for address, path in run_on_workers(find_unreadable_path, required_paths).items():
            if isinstance(path, str):
                reported_path = self.shared_directory if self._progress_topic in path else path
                raise ClusterError(
                    f"Worker {address} cannot read {reported_path}. "
                    "Every worker needs a local store and local videos at the same paths."
                )
        if self._required_decoder:
            for address, error in run_on_workers(validate_decoder, self._required_decoder).items():
                if isinstance(error, ConfigurationError):
                    raise ConfigurationError(f"Worker {address}: {error}")

    def _poll_workers(self) -> dict[str, bool]:
        """Return whether each live worker has a GPU, by address."""
        with self._state_changed:
            if self._is_cancelled:
                raise InterruptedError("The run was stopped.")
            if time.monotonic() - self._last_poll_time > POLL_INTERVAL_S:
                if self._client.status != "running":
                    raise ClusterError(_SCHEDULER_LOST_MESSAGE)
                workers = self._client.scheduler_info(n_workers=-1)["workers"]
                self._validate_external_workers(sorted(workers.keys() - self._has_gpu_by_worker))
                self._has_gpu_by_worker = {
                    address: "GPU" in info["resources"] for address, info in workers.items()
                }
                self._last_poll_time = time.monotonic()
            return self._has_gpu_by_worker

    def _find_eligible_workers(self, resource: Resource) -> set[str]:
        requires_gpu = resource == "gpu" and self.has_gpu
        workers = self._poll_workers()
        return {address for address, has_gpu in workers.items() if has_gpu or not requires_gpu}

    @contextmanager
    def _lease_worker(self, resource: Resource) -> Iterator[str]:
        with self._state_changed:
            deadline = time.monotonic() + WORKER_TIMEOUT_S
            while True:
                eligible_workers = self._find_eligible_workers(resource)
                if idle_workers := eligible_workers - self._busy_workers:
                    break
                if eligible_workers:
                    deadline = time.monotonic() + WORKER_TIMEOUT_S
                elif time.monotonic() > deadline:
                    raise ClusterError(
                        f"The Dask cluster has had no worker for {WORKER_TIMEOUT_S} s. "
                        "Start a worker, and run again."
                    )
                self._state_changed.wait(POLL_INTERVAL_S)
            address = min(idle_workers)
            self._busy_workers.add(address)
        try:
            yield address
        finally:
            with self._state_changed:
                self._busy_workers.remove(address)
                self._state_changed.notify_all()


def _has_content(path: Path | None) -> bool:
    return bool(path and path.exists() and path.stat().st_size)


def _validate_version(process_name: str, version: object) -> None:
    expected_version = importlib.metadata.version("tubeflow")
    if version != expected_version and not isinstance(version, OSError):  # OSError: it has died
        installed = f"tubeflow {version}" if isinstance(version, str) else "no tubeflow"
        raise ClusterError(
            f"{process_name} has {installed}. Install tubeflow {expected_version} there."
        )
