"""Fixtures of the flow tests: clips of real video, a Prefect server and a Dask cluster."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import pandas as pd
import psutil
import pytest
from scipy.io import savemat

import tubeflow.flows  # noqa: F401  (disables Prefect's analytics before Prefect is imported)
from tubeflow.demo import get_demo_video_path

_prefect_home = tempfile.TemporaryDirectory(prefix="tubeflow-test-prefect-")
os.environ["PREFECT_HOME"] = _prefect_home.name
os.environ.pop("PREFECT_API_URL", None)
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])

CLIP_FRAME_COUNT = 5


@pytest.fixture(scope="session")
def short_clip_settings():
    """Setting overrides that produce tubes in a very short clip, regardless of the scores."""
    return [
        "people.max_people=1", "link.labels=one", "link.start_score=0", "link.shortest_s=0",
        "link.no_action_weight=0",
    ]  # fmt: skip


@pytest.fixture(scope="session")
def clip_paths(tmp_path_factory):
    """Six different short clips, each with a stationary cyclist at the same position."""
    directory = tmp_path_factory.mktemp("clips")
    with av.open(str(get_demo_video_path())) as source:
        images = [
            frame.to_ndarray(width=320, height=240, format="rgb24") for frame in source.decode(0)
        ]
    for index in range(6):
        with av.open(str(directory / f"{index}.avi"), "w") as output:
            stream = output.add_stream("mpeg4", rate=25, width=320, height=240, bit_rate=2_000_000)
            for image in images[112 + 4 * index :][:CLIP_FRAME_COUNT]:
                output.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
            output.mux(stream.encode())
    return sorted(directory.iterdir())


@pytest.fixture
def video_directory(tmp_path, clip_paths):
    """A directory with two videos that have the same file name."""
    directory = tmp_path / "archive"
    for name, clip_path in zip(("a/clip.avi", "b/clip.avi"), clip_paths, strict=False):
        (directory / name).parent.mkdir(parents=True)
        shutil.copy(clip_path, directory / name)
    return directory


@pytest.fixture(scope="session")
def write_ucf101_dataset(clip_paths):
    """A function that writes UCF101's directory layout, given the clip index of each video."""

    def write_dataset(root, train, test):
        tube_dtype = [(field, "O") for field in ("sf", "ef", "class", "boxes")]
        boxes = np.tile([190, 50, 50, 145], (CLIP_FRAME_COUNT, 1))  # the cyclist: x, y, w, h
        tubes = np.array([(1, CLIP_FRAME_COUNT, 3, boxes)], tube_dtype)
        annotations = []
        (root / "ucfTrainTestlist").mkdir(parents=True, exist_ok=True)
        (root / "UCF-101/Biking").mkdir(parents=True, exist_ok=True)
        for subset, clip_indices in (("train", train), ("test", test)):
            names = [f"Biking/v_Biking_{subset}{index}" for index in range(len(clip_indices))]
            listing = "".join(f"{name}.avi\n" for name in names)
            (root / "ucfTrainTestlist" / f"{subset}list01.txt").write_text(listing)
            for name, clip_index in zip(names, clip_indices, strict=True):
                shutil.copy(clip_paths[clip_index], root / "UCF-101" / f"{name}.avi")
                annotations.append((name, CLIP_FRAME_COUNT, tubes))
        annotation_dtype = [(field, "O") for field in ("name", "num_imgs", "tubes")]
        savemat(root / "finalAnnots.mat", {"annot": np.array(annotations, annotation_dtype)})
        return root

    return write_dataset


@pytest.fixture(scope="session")
def prefect_api_url():
    """The URL of a Prefect server that records the flow runs of this process."""
    from tubeflow.flows.runtime.prefect_server import connect_prefect_api

    with connect_prefect_api() as url:
        yield url


@pytest.fixture(scope="session")
def prefect_environment(prefect_api_url):
    """The variables with which a subprocess records its runs on this process's server."""
    from tubeflow.flows.runtime.prefect_server import start_ephemeral_server

    auth_string = start_ephemeral_server().auth_string
    return {"PREFECT_API_URL": prefect_api_url, "PREFECT_API_AUTH_STRING": auth_string}


@pytest.fixture(scope="session")
def assert_server_is_private():
    """A function that checks the access control of a Prefect server that a test has started."""
    import httpx
    from websockets.exceptions import ConnectionClosedError, InvalidStatus
    from websockets.sync.client import connect

    def check_server(api_url, auth_string):
        def get_status(auth_string, **headers):
            auth = tuple(auth_string.split(":")) if auth_string else None
            url = f"{api_url}/flow_runs/count"
            return httpx.post(url, auth=auth, headers=headers, trust_env=False).status_code

        def authenticate_websocket(token, origin=None):
            url = f"{api_url.replace('http', 'ws', 1)}/events/in"
            with connect(url, subprotocols=["prefect"], origin=origin, proxy=None) as websocket:
                websocket.send(json.dumps({"type": "auth", "token": token}))
                return json.loads(websocket.recv())["type"]

        origin = api_url.removesuffix("/api")
        assert get_status(auth_string) == get_status(auth_string, origin=origin) == 200
        assert get_status(auth_string, host="localhost:1", origin="http://localhost:1") == 200
        assert get_status(None) == get_status("tubeflow:wrong") == 401
        for host in ("other.example", "127.0.0.1.other.example", "localhost.other.example:80"):
            assert get_status(auth_string, host=host, origin=f"http://{host}") == 403
        for other_origin in ("http://other.example", "http://127.0.0.1:1", "null"):
            assert get_status(auth_string, origin=other_origin) == 403
        assert authenticate_websocket(auth_string) == "auth_success"
        with pytest.raises(ConnectionClosedError):
            authenticate_websocket(None)
        with pytest.raises(InvalidStatus, match="403"):
            authenticate_websocket(auth_string, "http://other.example")
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                assert auth_string.partition(":")[2] not in " ".join(process.cmdline())

    return check_server


@pytest.fixture(scope="session")
def start_process():
    """A context manager that runs a command, and on exit kills it and its descendants."""

    @contextmanager
    def run_command(*command, env=None, **options):
        with subprocess.Popen(
            list(map(str, command)), env=os.environ | (env or {}), text=True, **options
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    for member in [root := psutil.Process(process.pid), *root.children(True)]:
                        if member.is_running():
                            member.kill()

    return run_command


@pytest.fixture(scope="session")
def wait_until():
    """A function that polls `condition` until it returns a true value, and returns that value."""

    def poll_condition(condition, timeout_s=240):
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            assert time.monotonic() < deadline, f"The condition was not met in {timeout_s} s."
            time.sleep(0.05)
        return value

    return poll_condition


class ExternalCluster:
    """`dask scheduler` and `dask worker` processes without access to Prefect or the model hub."""

    def __init__(self, directory, start_process, wait_until):
        self.directory, self.start_process, self.wait_until = directory, start_process, wait_until
        self.exit_stack = ExitStack()

    def start_processes(self):
        from distributed import Client

        path = self.directory / "scheduler.json"
        scheduler = self._start_dask("scheduler", "--port", 0, "--scheduler-file", path)
        self.exit_stack.enter_context(scheduler)
        self.wait_until(lambda: path.exists() and path.read_text().endswith("}"))
        self.address = json.loads(path.read_text())["address"]
        self.client = self.exit_stack.enter_context(Client(self.address, set_as_default=False))
        for _ in range(2):
            self.exit_stack.enter_context(self.start_worker())

    def start_worker(self, *options, env=None):
        defaults = ("--nthreads", 1, "--memory-limit", 0, "--local-directory", self.directory)
        return self._start_dask("worker", self.address, *defaults, *options, env=env)

    def wait_for_workers(self, worker_count):
        self.wait_until(lambda: len(self.client.nthreads()) == worker_count)

    def _start_dask(self, *command, env=None):
        offline_environment = {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_CACHE": str(self.directory),
            "TUBEFLOW_BACKBONES": str(self.directory),
        }
        loopback = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")
        return self.start_process(
            "dask", *command, *loopback,
            env=offline_environment | (env or {}), stderr=subprocess.DEVNULL, cwd=self.directory,
        )  # fmt: skip


@pytest.fixture(scope="session")
def session_cluster(tmp_path_factory, start_process, wait_until):
    cluster = ExternalCluster(tmp_path_factory.mktemp("dask"), start_process, wait_until)
    with cluster.exit_stack:
        cluster.start_processes()
        yield cluster


@pytest.fixture
def external_cluster(session_cluster):
    """A cluster with exactly two workers, which keep their model loaded between tests."""
    session_cluster.wait_for_workers(2)
    return session_cluster


@pytest.fixture(scope="session")
def shared_store_directory(tmp_path_factory):
    """The single path at which tests create stores for the external cluster.

    The backbones are copied into the store, and a worker reloads them if their path changes.
    """
    return tmp_path_factory.mktemp("shared") / "store"


@pytest.fixture(scope="session")
def clear_store():
    """A function that deletes a store's contents except its backbones, and returns its path."""

    def delete_contents(directory):
        for path in directory.glob("[!.]*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        (directory / ".journal").unlink(missing_ok=True)
        return directory

    return delete_contents


@pytest.fixture
def store_directory(shared_store_directory, clear_store):
    return clear_store(shared_store_directory)


@pytest.fixture(scope="session")
def read_result_tables():
    """A function that reads a store's result tables with pandas, sorted by video."""

    def read_tables(directory):
        tables = {
            name: pd.read_parquet(directory / name).sort_values(
                "video", kind="stable", ignore_index=True
            )
            for name in ("detections", "boxes", "tubes")
        }
        tables["detections"]["scores"] = tables["detections"].scores.map(tuple)
        return tables

    return read_tables


@pytest.fixture(scope="session")
def ucf101_model_directory(
    prefect_api_url, session_cluster, shared_store_directory, clear_store, write_ucf101_dataset,
    short_clip_settings, tmp_path_factory,
):  # fmt: skip
    """A model for UCF101, trained for a few steps on clips 0 and 1."""
    from tubeflow import flows

    directory = tmp_path_factory.mktemp("training")
    root = write_ucf101_dataset(directory / "ucf101", train=[0, 1, 2], test=[2])
    schedule = ["training.steps=2", "training.detector_steps=3", "training.batch=2"]
    flows.train(
        "ucf101", root, directory / "model", clear_store(shared_store_directory),
        settings=[*short_clip_settings, *schedule], scheduler=session_cluster.address,
    )  # fmt: skip
    return directory / "model"
