import logging
import subprocess
import sys

import pytest
from prefect import flow, get_client

from tubeflow import flows

USER_SCRIPT = """
from prefect import flow

from tubeflow.flows import reprocess


@flow
def update_store():
    print("computed:", reprocess("results").computed)


if __name__ == "__main__":
    update_store()
"""


def test_flow_in_a_user_script_writes_each_message_once_to_stdout(
    prefect_environment, start_process, tmp_path
):
    (tmp_path / "script.py").write_text(USER_SCRIPT)
    with start_process(
        sys.executable, "script.py", env=prefect_environment, cwd=tmp_path,
        stdout=subprocess.PIPE, stderr=subprocess.PIPE,
    ) as process:  # fmt: skip
        stdout, stderr = process.communicate(timeout=120)
    assert stdout.splitlines() == [
        f"Nothing to reprocess: no run has detected anything into {tmp_path / 'results'}.",
        "computed: 0",
    ]
    assert "Nothing to reprocess" not in stderr


@pytest.mark.usefixtures("prefect_api_url")
def test_log_prints_sends_messages_to_the_run_log(tmp_path, capsys, wait_until):
    flow(log_prints=True, name="parent")(lambda: flows.reprocess(tmp_path))()
    assert not capsys.readouterr().out
    with get_client(sync_client=True) as client:
        wait_until(lambda: any(str(tmp_path) in log.message for log in client.read_logs()), 30)


@pytest.mark.usefixtures("prefect_api_url")
def test_caller_can_redirect_or_silence_the_package_logger(tmp_path, capsys, monkeypatch, caplog):
    package_logger = logging.getLogger("tubeflow")
    monkeypatch.setattr(package_logger, "handlers", [caplog.handler])
    flows.reprocess(tmp_path)
    assert caplog.text.count("Nothing to reprocess") == 1
    assert (package_logger.handlers, package_logger.propagate) == ([caplog.handler], True)

    package_logger.handlers.clear()
    caplog.set_level(logging.WARNING, logger="tubeflow")
    flows.reprocess(tmp_path)
    assert not capsys.readouterr().out
