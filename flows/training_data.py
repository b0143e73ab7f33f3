"""Runs the caching stages of `train` and `ablate` on the cluster."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tubeflow.errors import DatasetError
from tubeflow.flows.runtime.sharding import create_progress_bar
from tubeflow.flows.runtime.store_run import StoreRun
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.stages import training as training_stages
from tubeflow.tasks.stages.context import PerJobStage, StageFailure, VideoJob, WorkerContext
from tubeflow.tasks.stages.resource_checks import (
    check_disk_space_for_features,
    check_disk_space_for_frame_stacks,
)
from tubeflow.tasks.summary import format_count
from tubeflow.tasks.training.keypoint_sources import (
    compute_video_fingerprints,
    list_keypoint_sources,
    reuse_fastnet,
)
from tubeflow.tasks.training.protocols import TrainedFastNet

if TYPE_CHECKING:
    from tubeflow.tasks.preprocessing.frame_stacks import FrameStack

logger = logging.getLogger(__name__)

_SOURCES_PER_FILE = 100


def probe_examples(run: StoreRun, examples: Sequence[Example]) -> list[VideoJob]:
    """Probe the video of each example, and return jobs that carry the examples, in order."""
    run.require_shared_directory()
    jobs = run.probe_videos([example.source for example in examples], probe_all=True)
    return [
        replace(job, example=replace(example, source=job.source))
        for job, example in zip(jobs, examples, strict=True)
    ]


def probe_training_examples(
    run: StoreRun, dataset: Dataset, examples: Sequence[Example]
) -> list[VideoJob]:
    """Probe `examples`, and exclude those with the fingerprint of a test video of `dataset`."""
    test_examples = [
        example for example in dataset.held_out_examples if example.source.path.exists()
    ]
    jobs = probe_examples(run, [*examples, *test_examples])
    test_fingerprints = {job.record.fingerprint for job in jobs[len(examples) :]} - {""}
    jobs = [job for job in jobs[: len(examples)] if job.record.fingerprint not in test_fingerprints]
    if duplicate_count := len(examples) - len(jobs):
        duplicates = format_count(duplicate_count, "training video")
        logger.info("Excluded: %s with the content of a test video.", duplicates)
    return jobs


@dataclass
class ClusterStages:
    """Implements `TrainingStages` on the workers of `run`."""

    run: StoreRun
    dataset: Dataset
    training_jobs: list[VideoJob]
    test_jobs: list[VideoJob] = field(default_factory=list)

    @property
    def store_directory(self) -> Path:
        return self.run.store.local_directory

    @property
    def fingerprints(self) -> dict[str, str]:
        jobs = (job for job in self.training_jobs if not job.failure)
        return {job.source.video: job.record.fingerprint for job in jobs}

    def cache_key_frames(self) -> dict[str, Path]:
        check_disk_space_for_features(self.run.store, self.training_jobs)
        function = partial(training_stages.cache_key_frames, self.run.build_stage_context())
        paths = self._map_videos("Key frames", function, is_test=False)
        self.training_jobs = [job for job in self.training_jobs if job.source.video in paths]
        return paths

    def cache_person_clips(self, run_config: RunConfig, is_test: bool = False) -> dict[str, Path]:
        self.run.run_config = run_config
        context = self.run.build_stage_context()
        function = partial(training_stages.cache_person_clips, context, is_test)
        return self._map_videos("Person clips", function, is_test)

    def prepare_fastnet(self, settings: Settings) -> TrainedFastNet:
        if settings.parts.model:
            return reuse_fastnet(settings, self.dataset)

        from tubeflow.tasks.training.fastnet_trainer import train_fastnet

        examples = [job.example for job in self.training_jobs if job.example and not job.failure]
        sources = list_keypoint_sources(settings.parts, self.dataset, examples)
        sample_paths = []

        def collect_paths(results: list[tuple[Any, Path | StageFailure]]) -> None:
            for _, result in results:
                if isinstance(result, StageFailure):
                    raise DatasetError(f"Cannot create Fast-Net's samples. {result.message}")
                sample_paths.append(result)

        batches = list(batched(sources, _SOURCES_PER_FILE))
        function = partial(training_stages.cache_fastnet_samples, self.store_directory, settings)
        stage, weights = PerJobStage(function, "cpu"), list(map(len, batches))
        self.run.run_stage("Drawing parts", stage, batches, collect_paths, weights=weights)
        with self.show_progress("Fast-Net") as on_step:
            path, losses = train_fastnet(sample_paths, settings, self.store_directory, on_step)
        return TrainedFastNet(path, compute_video_fingerprints(sources), {"Fast-Net": losses})

    def cache_frame_stacks(
        self, settings: Settings, fastnet: TrainedFastNet, is_test: bool = False
    ) -> dict[str, "FrameStack"]:
        jobs = self.test_jobs if is_test else self.training_jobs
        check_disk_space_for_frame_stacks(self.run.store, jobs, settings.network)
        function = partial(
            training_stages.cache_frame_stack, self.store_directory, fastnet.weights_path, settings
        )
        return self._map_videos("Frame stacks", function, is_test)

    def release_workers(self, video_count: int) -> None:
        self.run.cluster.close()
        self.run.summary.computed = video_count
        self.run.finish_run()

    @contextmanager
    def show_progress(self, title: str) -> Iterator[Callable[[int, int, float], None]]:
        """Show a progress bar; without a terminal, log every tenth of the steps, or every 100."""
        with create_progress_bar("steps") as bar:
            task_id = bar.add_task(title, total=None)

            def report_step(step: int, step_count: int, loss: float) -> None:
                description = f"{title}, loss {loss:.2f}"
                bar.update(task_id, completed=step, total=step_count, description=description)
                if bar.disable and step % max(step_count // 10, 100) == 0:
                    logger.info(f"{title}: step {step:,} of {step_count:,}, loss {loss:.2f}")

            yield report_step

    def _map_videos[Result](
        self, title: str, function: Callable[[VideoJob, WorkerContext], Result], is_test: bool
    ) -> dict[str, Result]:
        jobs = self.test_jobs if is_test else self.training_jobs
        results = self.run.map_videos(title, function, jobs)
        if not results and not is_test:
            self.run.finish_run()
            raise DatasetError(
                f"No training video of {self.dataset.name} remains: each one failed or duplicates "
                "a test video. Check the videos and the split."
            )
        return results
