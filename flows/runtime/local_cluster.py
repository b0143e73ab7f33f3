"""A Dask cluster on this machine that only the run's own processes can connect to."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask.config
import psutil
from dask.system import CPU_COUNT
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, Worker
from distributed.node import ServerNode
from distributed.system import MEMORY_LIMIT

from tubeflow.flows.runtime.forkserver import WORKER_ENVIRONMENT
from tubeflow.flows.runtime.prefect_server import LOOPBACK_HOST
from tubeflow.tasks.stages.context import list_visible_gpus

WORKER_MEMORY_BYTES = 2 * 2**30
_LOCAL_DASK_CONFIG = {
    "distributed.nanny.pre-spawn-environ": WORKER_ENVIRONMENT,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}


@contextmanager
def open_local_cluster(requested_count: int | None, job_count: int) -> Iterator[Client]:
    """Run a cluster during the block, and yield its client.

    Args:
        requested_count: Maximum number of workers. By default one per GPU or core.
        job_count: The number of jobs, which also limits the number of workers.
    """
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_LOCAL_DASK_CONFIG))
        # `silence_logs` does not affect Prefect's handlers, which are active in a user's own flow.
        dask_logger = logging.getLogger("distributed")
        stack.callback(dask_logger.setLevel, dask_logger.level)
        dask_logger.setLevel(logging.CRITICAL)
        scratch_directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="tubeflow-"))
        local_cluster = stack.enter_context(
            _create_local_cluster(requested_count, job_count, scratch_directory)
        )
        stack.callback(_kill_workers, local_cluster)
        yield stack.enter_context(Client(local_cluster, set_as_default=False))


class _NodeWithoutHttp(ServerNode):
    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        # It has no authentication, and Dask cannot omit it. It closes before it can accept.
        super().start_http_server(*args, **kwargs)
        self.http_server.stop()


class SchedulerWithoutHttp(Scheduler, _NodeWithoutHttp):
    """A scheduler that listens only on its own address."""


class WorkerWithoutHttp(Worker, _NodeWithoutHttp):
    """A worker that listens only on its own address."""


def _kill_workers(local_cluster: SpecCluster) -> None:
    """Kill the workers, which hold no state. A graceful close takes seconds and races the nanny."""
    for nanny in local_cluster.workers.values():
        nanny.close_gracefully()  # disables the restart
        if pid := nanny.pid:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()


def _create_local_cluster(
    requested_count: int | None, job_count: int, scratch_directory: str
) -> SpecCluster:
    """Create one worker per GPU, or else per core. Cores without a worker become threads."""
    gpu_ids = list_visible_gpus()
    memory_bytes = min(psutil.virtual_memory().available, MEMORY_LIMIT)
    default_count = min(len(gpu_ids) or CPU_COUNT, memory_bytes // WORKER_MEMORY_BYTES)
    worker_count = max(min(requested_count or default_count, job_count), 1)
    thread_count = 1 if requested_count and not gpu_ids else max(CPU_COUNT // worker_count, 1)
    # Other users can reach loopback. Every connection needs this new key, which stays in memory.
    security = Security.temporary()
    network_options = {
        "host": LOOPBACK_HOST,
        "protocol": "tls",
        "security": security,
        "dashboard_address": f"{LOOPBACK_HOST}:0",
        "dashboard": False,
    }

    def build_worker_spec(index: int) -> dict[str, Any]:
        options = network_options | {
            "worker_class": WorkerWithoutHttp,
            "nthreads": thread_count,
            "memory_limit": 0,
            "local_directory": scratch_directory,
            "silence_logs": logging.CRITICAL,
        }
        if gpu_ids:
            options["resources"] = {"GPU": 1}
            options["env"] = {"CUDA_VISIBLE_DEVICES": gpu_ids[index % len(gpu_ids)]}
        return {"cls": Nanny, "options": options}

    return SpecCluster(
        workers={index: build_worker_spec(index) for index in range(worker_count)},
        scheduler={"cls": SchedulerWithoutHttp, "options": {"port": 0, **network_options}},
        security=security,
        silence_logs=logging.CRITICAL,
    )
