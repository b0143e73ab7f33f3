import pytest

from tubeflow.errors import DatasetError, DiskFullError, ModelError, VideoError
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.stages.context import (
    ModelLoadError,
    PerJobStage,
    StageContext,
    StageFailure,
    WorkerContext,
    WorkerSetupError,
    load_worker_model,
)

WORKER = WorkerContext(thread_count=1, has_gpu=False)


def raise_or_return(job, worker):
    if isinstance(job, Exception):
        raise job
    return job


@pytest.mark.parametrize(
    ("error", "expected_failure"),
    [
        (VideoError("corrupt"), StageFailure("corrupt", is_permanent=True)),
        (DatasetError("no keypoints"), StageFailure("no keypoints")),
        (ModelError("diverged"), StageFailure("diverged")),
        (PermissionError("denied"), StageFailure("PermissionError: denied")),
    ],
)
def test_expected_error_fails_one_job_without_a_traceback(error, expected_failure):
    results = PerJobStage(raise_or_return, "cpu").run_jobs([1, error, 2], WORKER)
    assert results == [1, expected_failure, 2]


def test_unexpected_exception_keeps_its_traceback():
    (failure,) = PerJobStage(raise_or_return, "cpu").run_jobs([ValueError("shape")], WORKER)
    assert failure.message == "ValueError: shape"
    assert "in raise_or_return" in failure.traceback


def test_fatal_error_stops_the_shard():
    with pytest.raises(DiskFullError):
        PerJobStage(raise_or_return, "cpu").run_jobs([DiskFullError("full"), 1], WORKER)


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [(FileNotFoundError("weights"), ModelLoadError), (KeyError("layer"), WorkerSetupError)],
)
def test_model_loading_separates_user_errors_from_bugs(monkeypatch, error, expected_type):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr("tubeflow.networks.loading.model_loader.load_model", raise_error)
    monkeypatch.setattr("torch.set_num_threads", lambda thread_count: None)
    stage = PerJobStage(load_worker_model, "gpu")
    with pytest.raises(expected_type) as raised:
        stage.run_jobs([StageContext(RunConfig.load_for_model("jhmdb", []))], WORKER)
    assert raised.value.__cause__ is error
