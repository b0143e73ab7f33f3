"""The commands that start subprocesses, run through the installed executable."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from datetime import timedelta

import pandas as pd
import psutil
import pytest
import yaml
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.schedules import IntervalSchedule

from tubeflow import flows
from tubeflow.errors import VideoError
from tubeflow.flows.deployments import DEFAULT_DEPLOYMENTS_PATH


def list_descendants(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def find_listening_addresses(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.Error):
            addresses |= {
                connection.laddr
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            }
    return addresses


def have_all_exited(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_detect_starts_and_stops_loopback_services_without_configuration(
    prefect_api_url,
    external_cluster,
    video_directory,
    store_directory,
    short_clip_settings,
    read_result_tables,
    tmp_path,
    start_process,
    wait_until,
):
    (video_directory / "bad.mp4").write_text("not a video")
    (tmp_path / "tokenizers.py").write_text("raise SystemExit('the user has a tokenizers.py')")
    options = ["--model=jhmdb", *(f"--set={setting}" for setting in short_clip_settings)]
    descendants, addresses = set(), set()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_process(
        "tubeflow", "detect", video_directory, "--workers", 1, *options, cwd=tmp_path, **pipes
    ) as process:
        while process.poll() is None:
            descendants.update(list_descendants(process))
            addresses |= find_listening_addresses([psutil.Process(process.pid), *descendants])
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        stdout, stderr = process.communicate()
    assert process.returncode == 1
    assert stderr == "Error: 1 video failed; any others are finished.\n"
    assert stdout.splitlines()[0] == f"Settings: {' '.join(short_clip_settings)}"
    assert "2 computed, 1 failed" in stdout
    assert "frames per second" in stdout
    assert len([line for line in stdout.splitlines() if not line.startswith("Warning: ")]) == 6
    assert len(addresses) >= 3, "Prefect, the scheduler and a worker"
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    wait_until(lambda: have_all_exited(descendants), 10)

    (video_directory / "bad.mp4").unlink()
    flows.detect(
        video_directory,
        store_directory,
        model="jhmdb",
        settings=short_clip_settings,
        scheduler=external_cluster.address,
    )
    for name, rows in read_result_tables(tmp_path / "tubeflow-store").items():
        assert len(rows)
        pd.testing.assert_frame_equal(
            rows, read_result_tables(store_directory)[name], check_exact=True
        )


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda value: value.name
)
def test_no_process_remains_after_a_run_is_stopped(
    prefect_api_url, video_directory, tmp_path, start_process, wait_until, signal_number
):
    with start_process(
        "tubeflow", "detect", video_directory, "--workers", 1, cwd=tmp_path, stderr=subprocess.PIPE,
        process_group=0, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:  # fmt: skip
        wait_until(lambda: has_saved_settings(tmp_path))
        processes = list_descendants(process)
        send_signal = (
            os.killpg if signal_number == signal.SIGINT else os.kill
        )  # Ctrl-C reaches the workers too
        send_signal(process.pid, signal_number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert len(processes) >= 2
    wait_until(lambda: have_all_exited(processes), 30)


def has_saved_settings(directory):
    settings_path = directory / "tubeflow-store/store.json"
    return settings_path.exists() and "model_digest" in settings_path.read_text()


def test_serve_runs_deployments_and_schedules(
    ucf101_model_directory, write_ucf101_dataset, tmp_path, start_process, wait_until
):
    write_ucf101_dataset(tmp_path / "data/ucf101", train=[0], test=[2])
    (tmp_path / "models").mkdir()
    (tmp_path / "models/ucf101").symlink_to(ucf101_model_directory)
    (tmp_path / "tasks.py").write_text("raise SystemExit('the user has a tasks.py too')")
    environment = {
        "PREFECT_HOME": str(tmp_path / "prefect"),
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
    }
    log_path = tmp_path / "serve.log"
    with (
        log_path.open("w") as file,
        start_process(
            "tubeflow", "serve", "--port", 0, env=environment, cwd=tmp_path, stdout=file
        ) as serve,
    ):
        url = wait_until(
            lambda: serve.poll() or re.search(r"PREFECT_API_URL=(\S+)", log_path.read_text())
        )[1]
        secret = (tmp_path / "prefect/tubeflow-secret").read_text()
        environment |= {"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": secret}
        with SyncPrefectClient(url, auth_string=secret) as client:
            deployments = {
                f"{client.read_flow(deployment.flow_id).name}/{deployment.name}": deployment
                for deployment in client.read_deployments()
            }
            assert (
                len(deployments)
                == len(yaml.safe_load(DEFAULT_DEPLOYMENTS_PATH.read_text())["deployments"])
                == 5
            )
            nightly = deployments["reprocess/nightly"]
            assert nightly.schedules[0].schedule.cron == "0 2 * * *"
            assert nightly.global_concurrency_limit.limit == 1
            assert nightly.concurrency_options.collision_strategy == "CANCEL_NEW"

            command = ("prefect", "deployment", "run", "evaluate/ucf101", "--watch")
            with start_process(*command, env=environment, cwd=tmp_path) as watch:
                assert watch.wait(300) == 0
            (metrics,) = tmp_path.glob("stores/ucf101/reports/*/metrics.json")
            assert metrics.with_name("report.html").exists()
            assert "video-ap" in {artifact.key for artifact in client.read_artifacts()}
            (table_log,) = wait_until(
                lambda: [log for log in client.read_logs() if "video-mAP" in log.message], 30
            )
            assert table_log.name == "prefect.flow_runs"
            deployment_id = client.read_flow_run(table_log.flow_run_id).deployment_id
            assert deployment_id == deployments["evaluate/ucf101"].id

            interval_schedule = IntervalSchedule(interval=timedelta(seconds=5))
            client.create_deployment_schedules(nightly.id, [(interval_schedule, True)])
            wait_until(
                lambda: any(
                    run.deployment_id == nightly.id
                    and run.auto_scheduled
                    and run.state.is_completed()
                    for run in client.read_flow_runs()
                ),
            )
        processes = list_descendants(serve)
        assert {address.ip for address in find_listening_addresses(processes)} == {"127.0.0.1"}
        serve.terminate()
        assert serve.wait(60) == 0
    wait_until(lambda: have_all_exited(processes), 10)


def test_detect_video_returns_the_same_rows_as_the_flow(
    prefect_api_url,
    external_cluster,
    clip_paths,
    store_directory,
    short_clip_settings,
    read_result_tables,
):
    import tubeflow

    flows.detect(
        clip_paths[0],
        store_directory,
        model="jhmdb",
        settings=short_clip_settings,
        scheduler=external_cluster.address,
    )
    result, stored_tables = (
        tubeflow.detect_video(clip_paths[0], "jhmdb", settings=short_clip_settings),
        read_result_tables(store_directory),
    )
    assert len(result.tubes)
    # The thread count changes the summation order, and 8-bit quantization amplifies that.
    pd.testing.assert_frame_equal(result.tubes, stored_tables["tubes"], atol=1e-3)
    pd.testing.assert_frame_equal(result.boxes, stored_tables["boxes"], atol=0.5)
    with pytest.raises(VideoError, match=r"missing\.mp4"):
        tubeflow.detect_video("missing.mp4")
