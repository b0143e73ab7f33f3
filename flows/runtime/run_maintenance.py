"""Maintenance of the runs in Prefect's database: recovery of lost runs, and retention."""

import hashlib
import logging
import signal
import socket
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any

import filelock
import psutil
from prefect import get_client
from prefect.client.schemas.filters import (
    ArtifactFilter,
    ArtifactFilterFlowRunId,
    FlowFilter,
    FlowFilterName,
    FlowRunFilter,
    FlowRunFilterExpectedStartTime,
    FlowRunFilterParentTaskRunId,
    FlowRunFilterState,
    FlowRunFilterStateType,
    WorkPoolFilter,
    WorkPoolFilterName,
)
from prefect.client.schemas.objects import TERMINAL_STATES, FlowRun, State, StateType
from prefect.exceptions import ObjectNotFound
from prefect.settings import PREFECT_HOME
from prefect.states import Crashed
from prefect.types import DateTime

from tubeflow import flows
from tubeflow.flows.runtime.flow_definition import RUN_TAG
from tubeflow.flows.runtime.prefect_server import STOP_TIMEOUT_S

logger = logging.getLogger(__name__)

_SLOT_HOLDING_STATES = [StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]


@contextmanager
def reserve_worker_name() -> Iterator[str]:
    """Yield a new worker name, whose lock is held until the block ends or the process dies."""
    worker_name = f"{_compute_worker_prefix()}{uuid.uuid4().hex[:12]}"
    lock_path = _get_lock_path(worker_name)
    with filelock.FileLock(lock_path):
        try:
            yield worker_name
        finally:
            lock_path.unlink(missing_ok=True)


async def recover_lost_runs(work_pool_name: str, *, is_local_server: bool) -> None:
    """Stop the runs whose `serve` has died, and mark them crashed, which frees their slots.

    Args:
        work_pool_name: The pool whose runs are examined.
        is_local_server: Whether this `serve` has just started the server. The concurrency leases
            of all earlier workers are then lost. Otherwise, only the workers of this machine and
            `PREFECT_HOME` are examined.
    """
    async with get_client() as client:
        active_runs = await _read_all_pages(
            client.read_flow_runs,
            work_pool_filter=WorkPoolFilter(name=WorkPoolFilterName(any_=[work_pool_name])),
            flow_run_filter=FlowRunFilter(
                state=FlowRunFilterState(type=FlowRunFilterStateType(any_=_SLOT_HOLDING_STATES))
            ),
        )
        for run in active_runs:
            worker_name = str(run.labels.get("prefect.worker.name", ""))
            has_lock_file = worker_name.startswith(_compute_worker_prefix())
            is_lost = not _is_worker_alive(worker_name) if has_lock_file else is_local_server
            if is_lost:
                stop_processes(_find_run_processes(run), signal.SIGKILL)  # they lock the store
                state: State = Crashed(message="`tubeflow serve` was killed during this run.")
                await client.set_flow_run_state(run.id, state, force=True)
                logger.info("Marked the run %s as crashed: `serve` was killed.", run.name)


async def delete_expired_runs(retention_period: timedelta) -> None:
    """Delete the package's runs that ended before `retention_period`, with logs and artifacts.

    A flow's name alone does not identify a run as the package's. A subflow run belongs to the
    program that called it, and is kept.
    """
    cutoff = DateTime.now(UTC) - retention_period
    flow_filter = FlowFilter(name=FlowFilterName(any_=flows.__all__))
    run_filter = FlowRunFilter(
        state=FlowRunFilterState(type=FlowRunFilterStateType(any_=list(TERMINAL_STATES))),
        expected_start_time=FlowRunFilterExpectedStartTime(before_=cutoff),
        parent_task_run_id=FlowRunFilterParentTaskRunId(is_null_=True),
    )
    async with get_client() as client:
        deployment_ids = {
            deployment.id
            for deployment in await _read_all_pages(
                client.read_deployments, flow_filter=flow_filter
            )
            if (deployment.entrypoint or "").startswith(f"{flows.__name__}.")
        }
        for run in await _read_all_pages(
            client.read_flow_runs, flow_filter=flow_filter, flow_run_filter=run_filter
        ):
            is_package_run = run.deployment_id in deployment_ids or RUN_TAG in run.tags
            if is_package_run and run.state and run.state.timestamp < cutoff:
                artifact_filter = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[run.id]))
                with suppress(ObjectNotFound):  # another `serve` can delete it first
                    for artifact in await client.read_artifacts(artifact_filter=artifact_filter):
                        await client.delete_artifact(artifact.id)
                    await client.delete_flow_run(run.id)


def stop_processes(processes: set[psutil.Process], signal_number: signal.Signals) -> None:
    """Signal `processes`, and wait at most `STOP_TIMEOUT_S` for their exit without reaping them."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
    deadline = time.monotonic() + STOP_TIMEOUT_S
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)


async def _read_all_pages[Row](
    read_page: Callable[..., Awaitable[list[Row]]], **filters: Any
) -> list[Row]:
    rows: list[Row] = []
    while page := await read_page(**filters, offset=len(rows)):
        rows += page
    return rows


def _find_run_processes(run: FlowRun) -> set[psutil.Process]:
    """Return the run's process and its descendants, by the variable that they inherit."""
    return {
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("PREFECT__FLOW_RUN_ID") == str(run.id)
    }


def _compute_worker_prefix() -> str:
    location = repr((socket.gethostname(), PREFECT_HOME.value().resolve()))
    return f"tubeflow-{hashlib.sha256(location.encode()).hexdigest()[:8]}-"


def _get_lock_path(worker_name: str) -> Path:
    return PREFECT_HOME.value() / "tubeflow-workers" / f"{Path(worker_name).name}.lock"


def _is_worker_alive(worker_name: str) -> bool:
    lock_path = _get_lock_path(worker_name)
    try:
        with filelock.FileLock(lock_path, blocking=False):
            lock_path.unlink(missing_ok=True)
    except filelock.Timeout:
        return True
    return False
