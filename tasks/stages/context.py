"""The stage interface, and the inputs that every stage shares. Torch is imported on first use."""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from traceback import format_exception
from typing import TYPE_CHECKING, Literal, Protocol, Self

from tubeflow.errors import DiskFullError, ModelError, StoreError, TubeflowError, VideoError
from tubeflow.storage.datasets.splits import Example
from tubeflow.storage.download_cache import fetch_immutable_files
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store.schemas import VideoRecord, escape_invalid_utf8
from tubeflow.storage.video import Source, VideoInfo
from tubeflow.tasks.config.box_sources import BoxSource
from tubeflow.tasks.config.run_config import RunConfig

if TYPE_CHECKING:
    from tubeflow.networks.loading.components import PipelineComponents

type Resource = Literal["cpu", "gpu"]

MAX_CRASHES_PER_JOB = 2
_model_lock = threading.Lock()


class ModelLoadError(ModelError):
    """A worker cannot load the run's model. Any other ModelError fails only its job."""


class WorkerSetupError(RuntimeError):
    """An unexpected exception, its `__cause__`, occurred while a worker loaded the model."""


#: The errors that every other job would raise too. They stop the run instead of failing one job.
FATAL_ERRORS = (DiskFullError, ImportError, ModelLoadError, StoreError, WorkerSetupError)


@dataclass(frozen=True)
class WorkerContext:
    """A worker's resources.

    Attributes:
        thread_count: The number of threads that a stage may use.
        has_gpu: Whether a stage may use a GPU.
        report_progress: Takes the number of frames, videos or steps completed since the last
            call. It also resets the stall timeout.
        connect_networks: In a `VideoProcess`, makes a model run its networks on the worker's GPU.
        memory_bytes: The memory that a stage may use for processes of its own.
    """

    thread_count: int
    has_gpu: bool
    report_progress: Callable[[int], None] = lambda increment: None
    connect_networks: "Callable[[PipelineComponents], PipelineComponents] | None" = None
    memory_bytes: float = math.inf


@dataclass(frozen=True)
class StageFailure:
    """The reason why a job has no result.

    Attributes:
        message: The error message for the store and the summary.
        is_permanent: Whether the same file would fail again.
        traceback: The formatted traceback, if the exception was unexpected and so indicates a bug.
    """

    message: str
    is_permanent: bool = False
    traceback: str | None = None

    @classmethod
    def from_lost_worker(cls, has_stalled: bool, stall_timeout_s: float) -> Self:
        """Describe a job that stalled, or whose process crashed `MAX_CRASHES_PER_JOB` times."""
        if has_stalled:
            return cls(f"The worker stalled: no progress for stall_s={stall_timeout_s:g}.")
        return cls(f"{MAX_CRASHES_PER_JOB} workers crashed or ran out of memory.")

    @classmethod
    def from_exception(cls, error: Exception) -> Self:
        """Describe `error`, with its traceback unless it is a TubeflowError or an OSError."""
        if isinstance(error, TubeflowError):
            is_permanent = isinstance(error, VideoError) and not isinstance(
                error.__cause__, OSError
            )
            return cls(escape_invalid_utf8(error), is_permanent)
        message = escape_invalid_utf8(f"{type(error).__name__}: {error}")
        if isinstance(error, OSError):
            return cls(message)
        return cls(
            message, traceback=escape_invalid_utf8("".join(format_exception(error)).rstrip())
        )


class Stage[Job, Result](Protocol):
    """A computation that a worker applies to a whole shard of jobs. It must be picklable."""

    @property
    def resource(self) -> Resource:
        """The kind of worker: "gpu" selects workers with a GPU if there are any, "cpu" any."""

    def run_jobs(self, jobs: Sequence[Job], worker: WorkerContext) -> list[Result | StageFailure]:
        """Return a result or a failure for each job, in order. An exception stops the run."""


@dataclass(frozen=True)
class PerJobStage[Job, Result]:
    """A stage that calls `run_job` on each job in turn."""

    run_job: Callable[[Job, WorkerContext], Result | StageFailure]
    resource: Resource

    def run_jobs(self, jobs: Sequence[Job], worker: WorkerContext) -> list[Result | StageFailure]:
        """Return each job's result. An exception outside `FATAL_ERRORS` fails only its job."""
        results: list[Result | StageFailure] = []
        for job in jobs:
            worker.report_progress(0)
            try:
                results.append(self.run_job(job, worker))
            except FATAL_ERRORS:
                raise
            except Exception as error:
                results.append(StageFailure.from_exception(error))
        return results


@dataclass(frozen=True)
class VideoJob:
    """One video to process.

    Attributes:
        source: The video's name, path and frame numbering.
        record: Its row in the store, or a new one.
        info: Its header, after a successful probe.
        failure: The reason why the probe failed.
        example: Its annotations, for training and classification.
        box_source: The source of its person boxes.
    """

    source: Source
    record: VideoRecord
    info: VideoInfo | None = None
    failure: StageFailure | None = None
    example: Example | None = None
    box_source: BoxSource = field(default_factory=BoxSource)

    @property
    def frame_count(self) -> int:
        """An estimate from the data set, the header or the stored record, in that order."""
        fallback_count = self.info.frame_count if self.info else self.record.frames
        return self.source.numbering.frame_count or fallback_count


@dataclass(frozen=True)
class StageContext:
    """The inputs that all jobs of a run share. Paths are absolute, and valid on every worker.

    Attributes:
        store_directory: The store's `local_directory`, if the workers share it.
        store_root: The store's location.
        model_location: A copy of the model's directory, for workers that share no directory.
    """

    run_config: RunConfig
    store_directory: Path | None = None
    backbones: Mapping[str, Location] = field(default_factory=dict)
    store_root: Location | None = None
    model_location: Location | None = None

    @property
    def backbone_paths(self) -> dict[str, Path]:
        """The local path of each of `backbones`, which is downloaded on first use."""
        return {name: fetch_immutable_files(file) for name, file in self.backbones.items()}


def select_device(worker: WorkerContext) -> str:
    """Set torch's thread count to the worker's, and return the name of the worker's device."""
    import torch

    from tubeflow.networks.loading.model_loader import get_default_device

    torch.set_num_threads(worker.thread_count)
    return get_default_device() if worker.has_gpu else "cpu"


def load_worker_model(context: StageContext, worker: WorkerContext) -> "PipelineComponents":
    """Return the run's model on the worker's device. It is loaded once per process.

    Raises:
        ModelLoadError: The model's files are invalid, or it does not fit in memory.
        WorkerSetupError: Loading raised any other exception.
    """
    import torch

    from tubeflow.networks.loading.model_loader import load_model

    model, digest = context.run_config.model, context.run_config.card.digest
    try:
        if context.model_location:
            model = str(fetch_immutable_files(context.model_location))
        with _model_lock:
            components = load_model(model, select_device(worker), context.backbone_paths, digest)
        return worker.connect_networks(components) if worker.connect_networks else components
    except (TubeflowError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        raise ModelLoadError(f"Cannot load the model {model}: {error}") from error
    except Exception as error:
        raise WorkerSetupError(f"Cannot load the model {model}: {error!r}") from error


def list_visible_gpus() -> list[str]:
    """Return the IDs, as in CUDA_VISIBLE_DEVICES, of the GPUs that torch can use."""
    try:
        ctypes.CDLL(
            "libcuda.so.1"
        )  # without a driver, skip the import of torch, which takes seconds
    except OSError:
        return []
    import torch

    gpu_count, visible_ids = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_ids.split(",")[:gpu_count] if visible_ids else list(map(str, range(gpu_count)))
