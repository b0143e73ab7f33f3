"""Commands that defer their flow run: what they import, and what Prefect records."""

import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter

from tubeflow import flows
from tubeflow.errors import ClusterError
from tubeflow.flows.runtime import flow_definition
from tubeflow.flows.runtime.run_recording import (
    call_with_deferred_flow_run,
    record_failures,
    run_as_task,
    start_flow_run,
)

LIST_IMPORTS_SCRIPT = """
import sys
from tubeflow.cli import app

app(sys.argv[1:], standalone_mode=False)
print("imported:", *sorted(sys.modules.keys() & {"prefect", "distributed", "torch", "numba"}))
"""


def read_runs(flow_name):
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(flow_filter=FlowFilter(name={"any_": [flow_name]}))


def test_command_without_work_imports_no_services_unless_a_server_is_configured(
    prefect_environment, external_cluster, video_directory, store_directory, start_process
):
    def run_command(*arguments, env=None):
        command = [
            sys.executable,
            "-c",
            LIST_IMPORTS_SCRIPT,
            *arguments,
            "--store",
            store_directory,
        ]
        with start_process(*command, env=env, stdout=subprocess.PIPE) as process:
            output = process.communicate()[0]
        assert "2 up to date" in output
        return output.splitlines()[-1]

    flows.detect(video_directory, store_directory, scheduler=external_cluster.address)
    assert run_command("detect", video_directory) == "imported:"
    run_ids = {run.id for run in read_runs("reprocess")}
    assert run_command("reprocess", env=prefect_environment) == "imported: prefect"
    (run,) = [run for run in read_runs("reprocess") if run.id not in run_ids]
    assert run.state.is_completed()


@pytest.mark.usefixtures("prefect_api_url")
@pytest.mark.parametrize(
    ("error", "state_name"),
    [(None, "Completed"), (ValueError("invalid"), "Failed"), (KeyboardInterrupt(), "Crashed")],
)
def test_tasks_that_finish_before_the_flow_run_starts_are_recorded(
    error, state_name, monkeypatch, wait_until
):
    tasks_finished, create_tags = threading.Event(), flow_definition.tags

    def delay_flow_run(*names):
        assert tasks_finished.wait(60)
        return create_tags(*names)

    def process_videos(video_count: int):
        start_flow_run()
        for index in range(video_count):
            run_as_task(f"Test {index}", lambda: None)
        record_failures({"a.mp4": "It is corrupt."})
        tasks_finished.set()
        if error:
            raise error
        return video_count

    monkeypatch.setattr(flow_definition, "tags", delay_flow_run)
    process_videos.__name__ = state_name
    with pytest.raises(type(error)) if error else nullcontext():
        assert call_with_deferred_flow_run(process_videos, {"video_count": 2}, nullcontext()) == 2
    (run,) = read_runs(state_name)
    assert (run.state.name, run.parameters) == (state_name, {"video_count": 2})
    with get_client(sync_client=True) as client:
        run_filter = FlowRunFilter(id={"any_": [run.id]})

        def list_completed_tasks():
            tasks = client.read_task_runs(flow_run_filter=run_filter)
            return sorted(task.name for task in tasks if task.state.is_completed())

        wait_until(lambda: list_completed_tasks() == ["Test 0", "Test 1"], 60)
        artifacts = client.read_artifacts(flow_run_filter=run_filter)
        assert [artifact.key for artifact in artifacts if artifact.key] == ["failed-videos"]


def test_server_that_does_not_start_fails_the_command(monkeypatch):
    @contextmanager
    def fail_to_connect(*names):
        raise ClusterError("The Prefect server did not start.")
        yield

    def process_videos():
        start_flow_run()
        run_as_task("Test", lambda: None)

    monkeypatch.setattr(flow_definition, "tags", fail_to_connect)
    with pytest.raises(ClusterError, match="did not start"):
        call_with_deferred_flow_run(process_videos, {}, nullcontext())
