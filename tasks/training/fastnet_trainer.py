"""Caches Fast-Net's training samples, with part maps drawn from keypoints, and trains it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from tubeflow.networks.backbones.weight_files import VGG16_WEIGHTS, fetch_backbone_file
from tubeflow.networks.loading.model_loader import get_default_device
from tubeflow.networks.loading.weights import save_weights
from tubeflow.networks.options import Schedule
from tubeflow.networks.segmentation.body_parts import draw_parts
from tubeflow.networks.segmentation.fastnet import FastNet
from tubeflow.networks.training.fastnet_training import SAMPLE_MARGIN, fit_fastnet
from tubeflow.networks.training.training_loop import StepCallback
from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.datasets.image_datasets import AnnotatedImage
from tubeflow.storage.datasets.keypoints import scale_skeleton
from tubeflow.storage.datasets.splits import Example, Skeleton
from tubeflow.storage.filesystem import read_stamp
from tubeflow.storage.store.paths import get_training_directory
from tubeflow.storage.video import probe_video, read_frames
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.training.cache_keys import compute_training_key
from tubeflow.tasks.training.keypoint_sources import KeypointSource

_FRAMES_PER_VIDEO = 8


def cache_samples(
    sources: Sequence[KeypointSource],
    settings: Settings,
    store_directory: Path,
    report_progress: Callable[[int], None],
) -> Path:
    """Write one sample per image and up to eight per video, unless the file is cached.

    Returns:
        A file of consecutive uint8 arrays (side, side, 4): RGB, then the part map.
    """
    side, file_stamps, keypoints = _compute_sample_side(settings), [], []
    for source in sources:
        path = source.image_path if isinstance(source, AnnotatedImage) else source.source.path
        file_stamps.append((str(path), *read_stamp(path).split(":")[:2]))
        keypoints.append(
            source.ground_truth if isinstance(source, AnnotatedImage) else _read_skeletons(source)
        )
    key = compute_training_key(file_stamps, repr(keypoints), side)
    path = get_training_directory(store_directory) / f"parts-{key}.bin"
    if not path.exists():
        with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            for source in sources:
                for rgb, (width, height), skeletons in _read_images(source, side):
                    scaled = [
                        scale_skeleton(skeleton, side / width, side / height)
                        for skeleton in skeletons
                    ]
                    file.write(np.dstack([rgb, draw_parts(scaled, side, side)]).tobytes())
                report_progress(1)
    return path


def train_fastnet(
    sample_paths: Sequence[Path],
    settings: Settings,
    store_directory: Path,
    on_step: StepCallback | None = None,
) -> tuple[Path, list[float]]:
    """Train Fast-Net on files from `cache_samples`.

    Returns:
        The weights file in the store's training directory, and the loss of every step.
    """
    side, options = _compute_sample_side(settings), settings.network
    key = compute_training_key(
        sorted(path.name for path in sample_paths),
        (options.parts_size, options.parts_width),
        settings.parts.model_dump(include=set(Schedule.model_fields)),
    )
    sample_bytes = 4 * side**2
    sample_offsets = [
        (path, offset)
        for path in sorted(sample_paths)
        for offset in range(0, path.stat().st_size, sample_bytes)
    ]

    def read_sample(index: int) -> NDArray[np.uint8]:
        path, offset = sample_offsets[index]
        return np.fromfile(path, np.uint8, sample_bytes, offset=offset).reshape(side, side, 4)

    torch.manual_seed(settings.parts.seed)
    fastnet = FastNet(options)
    if options.parts_width == 1:
        fastnet.load_vgg_weights(fetch_backbone_file(VGG16_WEIGHTS))
    fastnet.to(get_default_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
    checkpoint_path = get_training_directory(store_directory) / f"fastnet-{key}.pt"
    losses = fit_fastnet(
        fastnet, read_sample, len(sample_offsets), settings.parts, checkpoint_path, on_step
    )
    weights_path = checkpoint_path.with_suffix(".safetensors")
    with write_file_atomically(weights_path) as temporary_path:
        save_weights(fastnet, temporary_path)
    return weights_path, losses


def _compute_sample_side(settings: Settings) -> int:
    return round(settings.network.parts_size * SAMPLE_MARGIN)


def _read_skeletons(example: Example) -> list[list[Skeleton]]:
    assert example.read_skeletons
    return example.read_skeletons()


def _read_images(
    source: KeypointSource, side: int
) -> Iterator[tuple[NDArray[np.uint8], tuple[int, int], list[Skeleton]]]:
    """Yield RGB images resized to (side, side), each with its original size and its skeletons."""
    if isinstance(source, AnnotatedImage):
        assert isinstance(source.ground_truth, list)
        image = Image.open(source.image_path).convert("RGB")
        yield np.asarray(image.resize((side, side))), image.size, source.ground_truth
        return
    skeletons_by_frame, info = _read_skeletons(source), probe_video(source.source.path)
    indices = np.linspace(0, len(skeletons_by_frame) - 1, _FRAMES_PER_VIDEO).astype(int).tolist()
    frames = read_frames(source.source.path, source.source.numbering)
    for frame, skeletons in zip(frames, skeletons_by_frame, strict=False):
        if frame.index in indices and skeletons:
            yield frame.to_rgb((side, side)), (info.width, info.height), skeletons
