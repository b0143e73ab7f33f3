"""Local workers as a command starts them. Each test needs a separate process."""

import os
import subprocess
import sys

INSPECT_WORKER_SCRIPT = """
import resource
import sys
from pathlib import Path

from tubeflow.flows.runtime.dask_cluster import Cluster
from tubeflow.flows.runtime.forkserver import start_forkserver
from tubeflow.tasks.stages.context import PerJobStage


def inspect_modules(job, worker):
    torch = sys.modules.get("torch")
    allocation = b"x" * (1 << 30)
    return {
        "torch": bool(torch),
        "stages": "tubeflow.tasks.stages.detection" in sys.modules,
        "cuda": bool(torch and torch.cuda.is_initialized()) or "numba.cuda" in sys.modules,
        "prefect": "prefect" in sys.modules,
    }


with start_forkserver(), Cluster(Path.cwd(), worker_count=1) as cluster:
    cluster.start_workers(1)
    stage = PerJobStage(inspect_modules, "cpu")
    (flags,) = cluster.run_shard(stage, [0], stall_timeout_s=60, on_progress=id)
flags["usage_counted"] = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss > 1 << 20
print(*(name for name, is_set in flags.items() if is_set))
"""


def inspect_worker(directory, **environment):
    command = [sys.executable, "-c", INSPECT_WORKER_SCRIPT]
    return subprocess.check_output(
        command, cwd=directory, env=os.environ | environment, text=True
    ).split()


def test_forked_worker_is_preloaded_and_its_usage_counts_for_the_command(tmp_path):
    assert inspect_worker(tmp_path) == ["torch", "stages", "usage_counted"]


def test_workers_start_when_tmpdir_is_too_long_for_a_socket_path(tmp_path):
    (long_directory := tmp_path / ("d" * 120)).mkdir()
    assert "usage_counted" in inspect_worker(tmp_path, TMPDIR=str(long_directory))
