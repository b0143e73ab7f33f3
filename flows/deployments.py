"""The server, work pool and worker that run deployments, in one process tree."""

import asyncio
import logging
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import httpx
import psutil
from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists, PrefectException
from prefect.settings import get_current_settings, temporary_settings
from prefect.workers.process import ProcessWorker

from tubeflow.errors import ConfigurationError
from tubeflow.flows import DEFAULT_RETENTION_DAYS
from tubeflow.flows.runtime.prefect_server import (
    connect_prefect_api,
    load_auth_string,
    spawn_server,
    write_private_file,
)
from tubeflow.flows.runtime.run_maintenance import (
    delete_expired_runs,
    recover_lost_runs,
    reserve_worker_name,
    stop_processes,
)

logger = logging.getLogger(__name__)

WORK_POOL_NAME = "tubeflow"
DEFAULT_DEPLOYMENTS_PATH = Path(__file__).with_name("prefect.yaml")
SECRET_FILE_NAME = "tubeflow-secret"
RETENTION_INTERVAL_S = 3600


def serve_deployments(
    port: int = 4200,
    deployments_path: Path = DEFAULT_DEPLOYMENTS_PATH,
    retention_days: float = DEFAULT_RETENTION_DAYS,
) -> None:
    """Apply the deployments, and run them until Ctrl-C or SIGTERM.

    Args:
        port: The local server's port, or 0 for any free port. Unused if a server is configured.
        deployments_path: A `prefect.yaml` file.
        retention_days: Days after which the package's finished runs are deleted. 0 keeps them.

    Raises:
        ConfigurationError: The file is missing, or Prefect rejects it.
        ClusterError: The server cannot start or does not respond.
    """
    if not deployments_path.is_file():
        raise ConfigurationError(
            f"There is no file {deployments_path}. Pass a prefect.yaml to --deployments."
        )
    # Runs start with `python`, which must be this interpreter even if its venv is not activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    settings = get_current_settings()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if "query_seconds" not in settings.worker.model_fields_set:
            stack.enter_context(temporary_settings({"worker.query_seconds": 2}))
        server, secret_export = None, ""
        if not settings.api.url:
            secret_path = settings.home.absolute() / SECRET_FILE_NAME
            if configured_secret := settings.server.api.auth_string:
                write_private_file(secret_path, configured_secret.get_secret_value())
            server = stack.enter_context(spawn_server(port, load_auth_string(secret_path)))
            secret_export = (
                f'  export PREFECT_API_AUTH_STRING="$(cat {shlex.quote(str(secret_path))})"\n'
            )
        api_url = stack.enter_context(connect_prefect_api(server))
        _apply_deployments(deployments_path)
        asyncio.run(recover_lost_runs(WORK_POOL_NAME, is_local_server=server is not None))
        worker = ProcessWorker(WORK_POOL_NAME, name=stack.enter_context(reserve_worker_name()))
        instructions = (
            f"Serving deployments at {api_url.removesuffix('/api')}. Ctrl-C stops everything.\n"
            f"In another terminal:\n\n  export PREFECT_API_URL={api_url}\n{secret_export}"
            "  prefect deployment run detect/videos -p paths=FOLDER --watch\n"
        )
        asyncio.run(_run_worker(worker, instructions, timedelta(days=retention_days)))


def _apply_deployments(deployments_path: Path) -> None:
    template = ProcessWorker.get_default_base_job_template()
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(
            WorkPoolCreate(name=WORK_POOL_NAME, type=ProcessWorker.type, base_job_template=template)
        )
    arguments = ["--no-prompt", "deploy", "--all", "--prefect-file", str(deployments_path)]
    process = subprocess.run(
        [sys.executable, "-P", "-m", "prefect", *arguments],
        env=os.environ | get_current_settings().to_environment_variables(exclude_unset=True),
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        last_line = (process.stdout + process.stderr).strip().rpartition("\n")[2]
        raise ConfigurationError(f"Prefect cannot apply {deployments_path}: {last_line}")


async def _run_worker(
    worker: ProcessWorker, instructions: str, retention_period: timedelta
) -> None:
    server_processes = set(psutil.Process().children())
    stop_event, loop = asyncio.Event(), asyncio.get_running_loop()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(signal_number, stop_event.set)
    tasks = [asyncio.create_task(worker.start(printer=lambda *_: None))]
    if retention_period:
        tasks.append(asyncio.create_task(_enforce_retention(retention_period)))
    for task in tasks:
        task.add_done_callback(lambda _: stop_event.set())
    logger.info("%s", instructions)
    await stop_event.wait()
    # SIGTERM lets each run record its state. Stores survive both signals.
    run_processes = set(psutil.Process().children()) - server_processes
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        await asyncio.to_thread(stop_processes, run_processes, signal_number)
    for task in tasks:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def _enforce_retention(retention_period: timedelta) -> None:
    while True:
        try:
            await delete_expired_runs(retention_period)
        except (httpx.HTTPError, PrefectException) as error:
            logger.warning("Cannot delete expired runs until the next attempt: %s", error)
        await asyncio.sleep(RETENTION_INTERVAL_S)
