"""The job functions here are closures, which are pickled by value for the workers."""

import ctypes
import os
import re
import signal
import time

import pytest
from distributed import get_worker

from tubeflow.errors import ClusterError, DiskFullError
from tubeflow.flows.runtime.dask_cluster import Cluster
from tubeflow.flows.runtime.sharding import run_stage
from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.tasks.stages.context import PerJobStage

pytestmark = pytest.mark.usefixtures("prefect_api_url")


def collect_results(cluster, stage, jobs, stall_timeout_s=60, **options):
    results = []
    cluster.start_workers(len(jobs))
    run_stage(
        cluster, "Test", stage, jobs, results.extend, stall_timeout_s=stall_timeout_s, **options
    )
    assert len(results) == len(jobs)
    return dict(results)


def test_job_that_crashes_or_stalls_its_worker_fails_alone(tmp_path):
    def run_job(job, worker):
        if job == "crash" or (job == "crash once" and not (tmp_path / job).exists()):
            (tmp_path / job).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if job == "stall":
            ctypes.PyDLL(None).sleep(600)  # native code that holds the GIL
        if job == "raise":
            raise KeyError("odd")
        for _ in range(12 * (job == "slow")):
            time.sleep(0.25)
            worker.report_progress(1)
        return job.upper()

    valid_jobs = ["slow", "crash once", *"abcdefghij"]
    jobs = ["a0", "crash", *valid_jobs, "raise", "stall"]
    with Cluster(tmp_path, worker_count=2) as cluster:
        results = collect_results(cluster, PerJobStage(run_job, "cpu"), jobs, stall_timeout_s=2)
    assert "crashed" in results.pop("crash").message
    assert "stalled" in results.pop("stall").message
    failure = results.pop("raise")
    assert (failure.message, failure.is_permanent) == ("KeyError: 'odd'", False)
    assert results == {job: job.upper() for job in ["a0", *valid_jobs]}


def test_worker_traceback_is_logged_once_per_location(tmp_path, external_cluster, caplog):
    def parse_job(job, worker):
        return int(f"not a number {job}")

    with Cluster(tmp_path, scheduler_address=external_cluster.address) as cluster:
        results = collect_results(cluster, PerJobStage(parse_job, "cpu"), range(20))
    assert all("in parse_job" in failure.traceback for failure in results.values())
    (record,) = [record for record in caplog.records if record.levelname == "ERROR"]
    assert "Traceback" in record.getMessage()
    assert "in parse_job" in record.getMessage()


def test_stage_receives_a_whole_shard(tmp_path, external_cluster):
    class ShardEchoStage:
        resource = "cpu"

        def run_jobs(self, jobs, worker):
            return [tuple(jobs)] * len(jobs)

    with Cluster(tmp_path, scheduler_address=external_cluster.address) as cluster:
        shards = collect_results(cluster, ShardEchoStage(), range(20))
        single_shards = collect_results(
            cluster, ShardEchoStage(), range(20), one_job_per_shard=True
        )
    assert shards[0] == (0, 1, 2, 3, 4)
    assert single_shards == {job: (job,) for job in range(20)}


def test_full_disk_stops_the_run(tmp_path, external_cluster):
    def write_file(job, worker):
        import resource

        previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, previous_limits[1]))
        try:
            write_text_atomically(tmp_path / str(job), "more than the limit of 10 bytes")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)

    with (
        Cluster(tmp_path, scheduler_address=external_cluster.address) as cluster,
        pytest.raises(DiskFullError, match="The disk is full"),
    ):
        collect_results(cluster, PerJobStage(write_file, "cpu"), range(20))


def test_gpu_stages_run_on_gpu_workers_and_cpu_stages_on_any(tmp_path, external_cluster, caplog):
    def describe_worker(job, worker):
        time.sleep(0.05)
        return get_worker().address, worker.has_gpu

    def find_used_workers(cluster, resource):
        stage = PerJobStage(describe_worker, resource)
        return set(collect_results(cluster, stage, range(20)).values())

    caplog.set_level("INFO", logger="tubeflow")
    with Cluster(tmp_path, scheduler_address=external_cluster.address) as cluster:
        assert len(find_used_workers(cluster, "gpu")) == 2
    assert "No worker offers a GPU" in caplog.text

    caplog.clear()
    with external_cluster.start_worker("--resources", "GPU=1", "--no-nanny"):
        external_cluster.wait_for_workers(3)
        with Cluster(tmp_path, scheduler_address=external_cluster.address) as cluster:
            assert [has_gpu for _, has_gpu in find_used_workers(cluster, "gpu")] == [True]
            assert len(find_used_workers(cluster, "cpu")) == 3
    assert not [record for record in caplog.records if record.name.startswith("tubeflow")]


def test_worker_with_another_version_is_rejected_before_any_work(tmp_path, external_cluster):
    metadata_path = tmp_path / "tubeflow-0.0.1.dist-info/METADATA"
    write_text_atomically(metadata_path, "Metadata-Version: 2.1\nName: tubeflow\nVersion: 0.0.1\n")
    with external_cluster.start_worker("--no-nanny", env={"PYTHONPATH": str(tmp_path)}):
        external_cluster.wait_for_workers(3)
        with (
            Cluster(tmp_path, scheduler_address=external_cluster.address) as cluster,
            pytest.raises(ClusterError, match=r"Worker tcp://\S+ has tubeflow 0\.0\.1"),
        ):
            cluster.start_workers(1)


def test_path_that_workers_cannot_read_is_rejected(tmp_path, external_cluster):
    with Cluster(tmp_path, scheduler_address=external_cluster.address) as cluster:
        cluster.start_workers(1)
        cluster.require_paths([tmp_path])
        with pytest.raises(ClusterError, match=re.escape(f"cannot read {tmp_path / 'unmounted'}")):
            cluster.require_paths([tmp_path / "unmounted"])
