"""`serve`: its secret, its recovery after a kill, and the retention of runs."""

import asyncio
import os
import re
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest
from prefect import flow, get_client
from prefect.artifacts import create_table_artifact
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, WorkPoolCreate
from prefect.client.schemas.schedules import IntervalSchedule
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Completed, Running

from tubeflow import flows
from tubeflow.flows.runtime.run_maintenance import (
    delete_expired_runs,
    recover_lost_runs,
    reserve_worker_name,
)


def test_nightly_run_succeeds_after_serve_is_killed(
    prefect_api_url, tmp_path, start_process, wait_until, assert_server_is_private
):
    # The run blocks on reading this pipe, as if it were in the middle of a long video.
    settings_path = tmp_path / "tubeflow-store/store.json"
    settings_path.parent.mkdir()
    os.mkfifo(settings_path)
    environment = {"PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2"}
    log_path = tmp_path / "serve.log"

    @contextmanager
    def start_serve(*options):
        with (
            log_path.open("w") as log_file,
            start_process(
                "tubeflow", "serve", "--port", 0, *options,
                env=environment, cwd=tmp_path, stdout=log_file,
            ) as serve,
        ):  # fmt: skip
            wait_until(lambda: serve.poll() is not None or "--watch" in log_path.read_text())
            exports = re.findall("export .*", log_path.read_text())
            assert len(exports) == 2
            script = "\n".join([*exports, "printenv PREFECT_API_URL PREFECT_API_AUTH_STRING"])
            url, secret = subprocess.check_output(["sh", "-c", script], text=True).split()
            with SyncPrefectClient(url, auth_string=secret) as client:
                yield serve, client, url, secret

    with ExitStack() as stack:
        serve, client, url, secret = stack.enter_context(start_serve())
        nightly = client.read_deployment_by_name("reprocess/nightly")
        subprocess.run(
            ["prefect", "deployment", "run", "reprocess/nightly"],
            env=os.environ | {"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": secret},
            check=True,
        )
        (lost_run,) = [
            run
            for run in client.read_flow_runs()
            if run.deployment_id == nightly.id and not run.auto_scheduled
        ]
        wait_until(lambda: client.read_flow_run(lost_run.id).state.is_running())
        assert_server_is_private(url, secret)
        assert secret not in log_path.read_text()
        secret_path = Path(os.environ["PREFECT_HOME"], "tubeflow-secret")
        assert (secret_path.read_text(), secret_path.stat().st_mode & 0o777) == (secret, 0o600)
        orphans = psutil.Process(serve.pid).children(recursive=True)
        stack.callback(lambda: [orphan.kill() for orphan in orphans if orphan.is_running()])
        serve.kill()
        serve.wait()
        settings_path.rename(tmp_path / "pipe")

        serve, client, _, restarted_secret = stack.enter_context(start_serve())
        assert restarted_secret == secret
        assert client.read_flow_run(lost_run.id).state.is_crashed()
        for orphan in orphans:
            assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE
        schedule = IntervalSchedule(
            interval=timedelta(hours=1), anchor_date=datetime.now(UTC) + timedelta(seconds=8)
        )
        client.create_deployment_schedules(nightly.id, [(schedule, True)])
        (run,) = wait_until(
            lambda: [
                run
                for run in client.read_flow_runs()
                if run.auto_scheduled and run.state.is_final()
            ]
        )
        assert run.state.is_completed()
        serve.terminate()
        assert serve.wait(60) == 0


@pytest.fixture
def client(prefect_api_url):
    with get_client(sync_client=True) as client:
        yield client


def test_recovery_on_a_shared_server_keeps_the_runs_of_live_and_unknown_workers(client):
    client.create_work_pool(WorkPoolCreate(name="shared", type="process"))
    flow_id = client.create_flow_from_name("reprocess")
    deployment_id = client.create_deployment(flow_id, "shared", work_pool_name="shared")
    with reserve_worker_name() as dead_worker:
        pass
    with reserve_worker_name() as live_worker:
        run_ids = []
        for worker_name in (dead_worker, live_worker, "ProcessWorker on another machine"):
            labels = {"prefect.worker.name": worker_name}
            run = client.create_flow_run_from_deployment(
                deployment_id, state=Running(), labels=labels
            )
            run_ids.append(run.id)
        for is_local_server, expected_states in [
            (False, ["Crashed", "Running", "Running"]),
            (True, ["Crashed", "Running", "Crashed"]),
        ]:
            asyncio.run(recover_lost_runs("shared", is_local_server=is_local_server))
            assert [client.read_flow_run(id).state.name for id in run_ids] == expected_states


def test_retention_deletes_only_expired_runs_of_the_package(client, tmp_path):
    def create_deployment_run(name, entrypoint, state):
        flow_id = client.create_flow_from_name("detect")
        deployment_id = client.create_deployment(flow_id, name, entrypoint=entrypoint)
        return client.create_flow_run_from_deployment(deployment_id, state=state).id

    def call_flow(function):
        return function(tmp_path, return_state=True).state_details.flow_run_id

    def find_existing_runs():
        existing_ids = set()
        for run_id in expired_ids | kept_ids:
            with suppress(ObjectNotFound):
                existing_ids.add(client.read_flow_run(run_id).id)
        return existing_ids

    @flow(name="reprocess")
    def run_other_program(store):
        kept_ids.add(call_flow(flows.reprocess))
        create_table_artifact([{"count": 1}], key="other-program")

    entrypoint = "tubeflow.flows.detection.detect"
    expired_ids = {call_flow(flows.reprocess), create_deployment_run("a", entrypoint, Cancelled())}
    artifact = ArtifactCreate(key="expired", data="text", flow_run_id=min(expired_ids))
    client.create_artifact(artifact)
    kept_ids = {
        create_deployment_run("a", entrypoint, Running()),
        create_deployment_run("b", "other.flows.detect", Completed()),
    }
    kept_ids.add(call_flow(run_other_program))

    asyncio.run(delete_expired_runs(timedelta(hours=1)))
    assert find_existing_runs() == expired_ids | kept_ids
    asyncio.run(delete_expired_runs(timedelta(microseconds=1)))
    assert find_existing_runs() == kept_ids
    artifact_keys = {artifact.key for artifact in client.read_artifacts()}
    assert artifact_keys & {"other-program", "expired"} == {"other-program"}
