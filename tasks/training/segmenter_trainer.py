"""Trains the body-part segmenter on images, and evaluates it on Pascal-Person-Part."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.ndimage import maximum_filter

from tubeflow.networks.backbones.detr import Detr, Pyramid
from tubeflow.networks.options import Schedule
from tubeflow.networks.segmentation.body_parts import MIRRORED_PARTS, PART_NAMES, draw_parts
from tubeflow.networks.segmentation.pyramid_segmenter import (
    STRIDE,
    PyramidSegmenter,
    compute_part_loss,
    compute_part_maps,
    drop_feature_maps,
)
from tubeflow.networks.training.training_loop import StepCallback, run_training_loop
from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.datasets.image_datasets import PASCAL_PARTS, AnnotatedImage
from tubeflow.tasks.training.cache_keys import compute_training_key

DEFAULT_SCHEDULE = Schedule(steps=4000, batch=16, learning_rate=4e-3, weight_decay=0.1)
_CROP_SIZE = 192
_PASCAL_NAMES = {
    "neck": "torso",
    "face": "head",
    "forearm": "lower arm",
    "hand": "lower arm",
    "thigh": "upper leg",
    "shin": "lower leg",
    "foot": "lower leg",
}
_NAMES_WITHOUT_SIDE = [name.removeprefix("left ").removeprefix("right ") for name in PART_NAMES]
_PASCAL_INDEX_BY_PART = np.array(
    [PASCAL_PARTS.index(_PASCAL_NAMES.get(name, name)) for name in _NAMES_WITHOUT_SIDE]
)
_PART_BITMASK_BY_PASCAL_INDEX = np.bincount(
    _PASCAL_INDEX_BY_PART, 2 ** np.arange(len(PART_NAMES))
).astype(np.int32)


def sample_training_crop(
    example: AnnotatedImage, rng: np.random.Generator
) -> tuple[NDArray, NDArray[np.int32]]:
    """Crop a random square around a person, scaled to the typical size of people in video.

    Returns:
        The RGB crop (192, 192, 3), and a bitmask of the acceptable parts for each of its cells.
    """
    image, ground_truth = Image.open(example.image_path).convert("RGB"), example.ground_truth
    if isinstance(ground_truth, Path):
        mask = np.load(ground_truth)
        scale = rng.uniform(190, 290) / min(image.size)
    else:
        mask = draw_parts(ground_truth, *image.size)
        keypoints = np.array(list(ground_truth[0].values()))
        extent = max(np.ptp(keypoints.real), np.ptp(keypoints.imag))
        scale = np.exp(rng.uniform(np.log(90), np.log(260))) / extent

    side = _CROP_SIZE / scale
    person_pixels = np.argwhere(mask if mask.any() else mask + 1)[:, ::-1]
    max_offset = np.array(image.size) - side
    corner = rng.choice(person_pixels) - side * rng.uniform(0.4, 0.6, 2)
    left, top = corner.clip(np.minimum(max_offset, 0), np.maximum(max_offset, 0))
    box = round(left), round(top), round(left + side), round(top + side)
    crop = np.array(image.crop(box).resize((_CROP_SIZE, _CROP_SIZE), Image.Resampling.BILINEAR))
    grid_size = (_CROP_SIZE // STRIDE,) * 2
    labels = np.array(Image.fromarray(mask).crop(box).resize(grid_size, Image.Resampling.NEAREST))

    if is_flipped := rng.random() < 0.5:
        crop, labels = crop[:, ::-1].copy(), labels[:, ::-1]
    if isinstance(ground_truth, Path):
        return crop, _PART_BITMASK_BY_PASCAL_INDEX[labels]
    bitmask = np.int32(1) << (MIRRORED_PARTS[labels] if is_flipped else labels)
    # Shapes drawn from keypoints are approximate, so an adjacent cell may be part or background.
    return crop, np.where(labels == 0, maximum_filter(bitmask, 3) | 1, bitmask)


@torch.inference_mode()
def cache_features(
    examples: Iterable[AnnotatedImage], detr: Detr, cache_directory: Path
) -> list[Path]:
    """Cache the pyramid and the targets of one crop per image; return the files, of 1 MB each."""
    paths = []
    for index, example in enumerate(examples):
        key = compute_training_key(index, str(example.image_path), detr.digest)
        paths.append(path := cache_directory / f"{key}.safetensors")
        if not path.exists():
            crop, bitmask = sample_training_crop(example, np.random.default_rng(index))
            pyramid = detr.compute_pyramid(torch.from_numpy(crop)[None])
            tensors = {
                name: level[0].permute(1, 2, 0).half().contiguous()
                for name, level in pyramid._asdict().items()
            }
            tensors["part_bitmask"] = torch.from_numpy(bitmask).contiguous()
            with write_file_atomically(path) as temporary_path:
                save_file(tensors, temporary_path)
    return paths


def fit_segmenter(
    feature_paths: Sequence[Path],
    device: torch.device,
    checkpoint_path: Path,
    schedule: Schedule = DEFAULT_SCHEDULE,
    on_step: StepCallback | None = None,
) -> PyramidSegmenter:
    """Train a new segmenter on files from `cache_features`."""
    torch.manual_seed(schedule.seed)
    segmenter = PyramidSegmenter().to(device)

    def compute_loss(rng: np.random.Generator) -> torch.Tensor:
        indices = rng.integers(len(feature_paths), size=schedule.batch)
        crops = [load_file(feature_paths[index]) for index in indices]
        batch = {name: torch.stack([crop[name] for crop in crops]).to(device) for name in crops[0]}
        pyramid = Pyramid(*(batch[name].permute(0, 3, 1, 2).float() for name in Pyramid._fields))
        drop_feature_maps(pyramid, 0.1)
        return compute_part_loss(segmenter(pyramid), batch["part_bitmask"])

    run_training_loop(segmenter, compute_loss, schedule, checkpoint_path, on_step)
    return segmenter


@torch.inference_mode()
def compute_pascal_iou(
    examples: Iterable[AnnotatedImage], detr: Detr, segmenter: PyramidSegmenter
) -> dict[str, float]:
    """Return each Pascal part's IoU in percent, with images scaled to a shorter side of 240."""
    class_count = len(PASCAL_PARTS)
    pair_counts = np.zeros(class_count**2, np.int64)
    for example in examples:
        assert isinstance(example.ground_truth, Path)
        image = Image.open(example.image_path).convert("RGB")
        width, height = (round(side * 240 / min(image.size)) for side in image.size)
        batch = torch.from_numpy(np.array(image.resize((width, height))))[None]
        logits = segmenter(detr.compute_pyramid(batch))
        part_map = Image.fromarray(compute_part_maps(logits, height, width)[0].cpu().numpy())
        upsampled = np.asarray(part_map.resize(image.size, Image.Resampling.NEAREST))
        pairs = _PASCAL_INDEX_BY_PART[upsampled] * class_count + np.load(example.ground_truth)
        pair_counts += np.bincount(pairs.ravel(), minlength=class_count**2)
    confusion = pair_counts.reshape(class_count, class_count)
    intersection = confusion.diagonal()
    union = confusion.sum(0) + confusion.sum(1) - intersection
    return dict(zip(PASCAL_PARTS, (100 * intersection / union.clip(1)).tolist(), strict=True))
