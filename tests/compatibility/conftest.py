"""The videos, models and stores that commit d8184c3 wrote. See write_fixtures.py."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def release_directory(tmp_path):
    """A writable copy of `videos/`, `models/PRESET/` and `stores/PRESET/`."""
    with tarfile.open(Path(__file__).parent / "fixtures/d8184c3.tar.xz") as archive:
        archive.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


@pytest.fixture(params=["default", "paper"])
def preset(request):
    return request.param


@pytest.fixture
def store_directory(release_directory, preset):
    return release_directory / "stores" / preset


@pytest.fixture
def model_directory(release_directory, preset):
    return release_directory / "models" / preset


@pytest.fixture
def read_file_versions():
    """A function that returns the inode and mtime of each file in some directories."""

    def read_versions(*directories):
        stats = {path: path.stat() for directory in directories for path in directory.rglob("*.*")}
        assert stats
        return {path: (stat.st_ino, stat.st_mtime_ns) for path, stat in stats.items()}

    return read_versions


@pytest.fixture
def run_python(tmp_path):
    """A function that runs Python with its own Prefect server, and returns standard output."""

    def run_process(*arguments, cwd):
        environment = os.environ | {
            "PREFECT_HOME": str(tmp_path / "prefect"),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "DO_NOT_TRACK": "1",
            # The default of 20 s is too short to create the database on a busy machine.
            "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
        }
        environment.pop("PREFECT_API_URL", None)
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=cwd, env=environment, capture_output=True, text=True, timeout=600,
        )  # fmt: skip
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_process
