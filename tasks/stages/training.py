"""The worker functions of training, ablation and classification. They import torch when called."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tubeflow.networks.options import NetworkOptions, TestingOptions
from tubeflow.storage.atomic_write import write_text_atomically
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.storage.store.paths import get_training_directory
from tubeflow.storage.video import compute_fingerprint
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.evaluation.classification_metrics import VideoPrediction, compute_accuracies
from tubeflow.tasks.stages.context import (
    StageContext,
    VideoJob,
    WorkerContext,
    load_worker_model,
    select_device,
)
from tubeflow.tasks.training.cache_keys import compute_training_key
from tubeflow.tasks.training.keypoint_sources import KeypointSource

if TYPE_CHECKING:
    from tubeflow.networks.segmentation.fastnet import FastNet
    from tubeflow.tasks.preprocessing.frame_stacks import FrameStack
    from tubeflow.tasks.training.feature_cache import FeatureCache


@dataclass(frozen=True)
class Trial:
    """One row of an ablation: its settings, and the cached classifier inputs by video name."""

    settings: Settings
    training_inputs: Mapping[str, Any]
    test_inputs: Mapping[str, Any]


def cache_key_frames(context: StageContext, job: VideoJob, worker: WorkerContext) -> Path:
    """Return the cache file of a training video's key frames and ground-truth boxes."""
    return _create_feature_cache(context, job, worker).cache_key_frames()


def cache_person_clips(
    context: StageContext, is_test: bool, job: VideoJob, worker: WorkerContext
) -> Path:
    """Return the cache file of a video's labelled person clips."""
    return _create_feature_cache(context, job, worker).cache_person_clips(is_test)


def cache_fastnet_samples(
    store_directory: Path,
    settings: Settings,
    sources: Sequence[KeypointSource],
    worker: WorkerContext,
) -> Path:
    """Return the cache file of Fast-Net's training samples from `sources`."""
    from tubeflow.tasks.training.fastnet_trainer import cache_samples

    return cache_samples(sources, settings, store_directory, worker.report_progress)


def cache_frame_stack(
    store_directory: Path,
    fastnet_path: Path,
    settings: Settings,
    job: VideoJob,
    worker: WorkerContext,
) -> "FrameStack":
    """Return a video's cached frame stack, with part maps from the weights at `fastnet_path`."""
    from tubeflow.tasks.preprocessing.frame_stacks import FrameStackCache

    assert job.example
    fastnet, digest = _load_fastnet(
        fastnet_path, fastnet_path.stat().st_mtime_ns, settings.network, select_device(worker)
    )
    cache = FrameStackCache(fastnet, digest, settings.network, settings, store_directory)
    return cache.cache_frame_stack(job.example, job.record.fingerprint, worker.report_progress)


def predict_video(context: StageContext, job: VideoJob, worker: WorkerContext) -> VideoPrediction:
    """Classify a test video with the run's model."""
    from tubeflow.tasks.training.trainers import get_trainer

    assert job.example and context.store_directory
    components = load_worker_model(context, worker)
    settings = context.run_config.settings.model_copy(update={"network": components.card.network})
    classifier, cached_video = get_trainer(settings).prepare_prediction(
        components, job.example, job.record.fingerprint, settings, context.store_directory,
        worker.report_progress,
    )  # fmt: skip
    return _classify_video(classifier, cached_video, settings.testing, worker.report_progress)


def run_trial(
    context: StageContext,
    dataset: Dataset,
    test_examples: Sequence[Example],
    trial: Trial,
    worker: WorkerContext,
) -> dict[str, Any]:
    """Train a trial's classifier and return its accuracies on `test_examples`, which are cached."""
    import torch

    from tubeflow.tasks.training.full_frame_trainer import find_initial_weights
    from tubeflow.tasks.training.trainers import get_trainer

    assert context.store_directory
    settings, report_progress = trial.settings, worker.report_progress
    weights_path = find_initial_weights(settings, context.backbone_paths)
    key = compute_training_key(
        trial,
        [(example.source.video, example.label) for example in test_examples],
        dataset.labels,
        weights_path and compute_fingerprint(weights_path),
    )
    path = get_training_directory(context.store_directory) / f"trial-{key}.json"
    if path.exists():
        return json.loads(path.read_text("utf-8"))

    labels, classifier = get_trainer(settings).fit_classifier(
        list(trial.training_inputs.values()), dataset.labels, settings, context.backbone_paths,
        context.store_directory, torch.device(select_device(worker)), lambda *_: report_progress(1),
    )  # fmt: skip
    predictions = {
        video_name: _classify_video(classifier, cached_video, settings.testing, report_progress)
        for video_name, cached_video in trial.test_inputs.items()
    }
    metrics = compute_accuracies(predictions, test_examples, dataset, labels, settings.network)
    write_text_atomically(path, json.dumps(metrics))
    return metrics


def _classify_video(
    classifier: Any,
    cached_video: "Path | FrameStack",
    options: TestingOptions,
    report_progress: Callable[[int], None],
) -> VideoPrediction:
    """Apply a trainer's classifier to a file of person clips or to a frame stack."""
    from tubeflow.tasks.evaluation.video_prediction import (
        predict_from_frame_stack,
        predict_from_person_clips,
    )

    if isinstance(cached_video, Path):
        return predict_from_person_clips(classifier, cached_video)
    return predict_from_frame_stack(classifier, cached_video, options, report_progress)


def _create_feature_cache(
    context: StageContext, job: VideoJob, worker: WorkerContext
) -> "FeatureCache":
    from tubeflow.networks.loading.person_clip_model import PersonClipComponents
    from tubeflow.tasks.training.feature_cache import FeatureCache

    components = load_worker_model(context, worker)
    assert job.example and context.store_directory and isinstance(components, PersonClipComponents)
    return FeatureCache(
        job.example, job.record.fingerprint, components, context.run_config.settings,
        context.store_directory, worker.report_progress,
    )  # fmt: skip


@lru_cache(maxsize=1)
def _load_fastnet(
    weights_path: Path, mtime_ns: int, options: NetworkOptions, device: str
) -> tuple["FastNet", str]:
    """Return the network and its weights' fingerprint. `mtime_ns` only invalidates the cache."""
    from tubeflow.networks.loading.weights import load_weights
    from tubeflow.networks.segmentation.fastnet import FastNet

    fastnet = load_weights(FastNet(options), weights_path).to(device)
    return fastnet, compute_fingerprint(weights_path)
