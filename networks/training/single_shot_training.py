"""Trains the single-shot detector on the ground-truth boxes of cached key frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor

from tubeflow.networks.backbones.pyramid_cache import read_pyramids, stack_padded
from tubeflow.networks.detection.single_shot import (
    FLOW_PLANES,
    MOTION_STRIDE,
    SingleShotDetector,
    compute_cell_centres,
)
from tubeflow.networks.options import Schedule
from tubeflow.networks.protocols import CELL_STRIDE, DensePredictions
from tubeflow.networks.segmentation.pyramid_segmenter import PyramidSegmenter, drop_feature_maps
from tubeflow.networks.training.training_loop import StepCallback, run_training_loop

# Each head's batch size as a fraction of the chain's: a pyramid costs far more than a clip.
_APPEARANCE_BATCH_FRACTION, _MOTION_BATCH_FRACTION = 0.25, 0.5
_PEAK_RADIUS_RANGE_PX = (16, 36)
_SCORE_LOSS_WEIGHT, _BOX_LOSS_WEIGHT = 0.1, 3.0


def encode_key_frames(
    inputs: Sequence[tuple[Path, NDArray]], boxes: Sequence[NDArray]
) -> dict[str, NDArray]:
    """Return the tensors of the file that `CachedKeyFrames.read_file` reads.

    Args:
        inputs: Each key frame's pyramid file and motion planes (H, W, C).
        boxes: Each key frame's ground-truth boxes (N, 4).
    """
    return {
        "pyramids": np.array([list(path.name.encode()) for path, _ in inputs], np.uint8),
        "motions": np.stack([planes for _, planes in inputs]),
        "boxes": np.concatenate(boxes),
        "counts": np.array(list(map(len, boxes))),
    }


@dataclass(frozen=True)
class CachedKeyFrames:
    """One video's key frames. Pyramids and motion planes are read on demand.

    Attributes:
        frame_size: Width and height in pixels, rounded to a multiple of `MOTION_STRIDE`.
        boxes: Each key frame's ground-truth boxes (N, 4), in pixels.
    """

    path: Path
    frame_size: tuple[int, int]
    pyramid_paths: list[Path]
    boxes: list[NDArray[np.float32]]

    @classmethod
    def read_file(cls, path: Path, pyramid_directory: Path) -> Self:
        """Read the boxes and pyramid paths from a file of `encode_key_frames` tensors."""
        with safe_open(path, "np") as file:
            names = [name.tobytes().decode() for name in file.get_tensor("pyramids")]
            boxes = np.split(file.get_tensor("boxes"), file.get_tensor("counts").cumsum()[:-1])
            _, row_count, column_count, _ = file.get_slice("motions").get_shape()
        frame_size = column_count * MOTION_STRIDE, row_count * MOTION_STRIDE
        return cls(path, frame_size, [pyramid_directory / name for name in names], boxes)

    def read_motion(self, index: int) -> Tensor:
        """Read the motion planes (H, W, C) of the key frame at `index`."""
        with safe_open(self.path, "pt") as file:
            return file.get_slice("motions")[index]


def fit_single_shot(
    network: SingleShotDetector,
    segmenter: PyramidSegmenter,
    videos: Sequence[CachedKeyFrames],
    schedule: Schedule,
    checkpoint_path: Path,
    on_step: StepCallback | None = None,
) -> list[float]:
    """Train the appearance and motion heads, sampling every video equally often.

    Args:
        segmenter: Its weights initialize the appearance head's decoder.

    Returns:
        The loss of every step.
    """
    device = next(network.parameters()).device
    network.appearance.decoder.load_state_dict(segmenter.state_dict(), strict=False)
    network.to(memory_format=torch.channels_last)

    def sample_key_frames(
        batch_fraction: float, rng: np.random.Generator
    ) -> list[tuple[CachedKeyFrames, int]]:
        indices = rng.integers(len(videos), size=max(round(batch_fraction * schedule.batch), 2))
        return [(videos[index], int(rng.integers(len(videos[index].boxes)))) for index in indices]

    def compute_loss(rng: np.random.Generator) -> Tensor:
        samples = sample_key_frames(_APPEARANCE_BATCH_FRACTION, rng)
        pyramid = read_pyramids([video.pyramid_paths[index] for video, index in samples], device)
        drop_feature_maps(pyramid, 0.15)
        appearance_loss = compute_detection_loss(
            network.appearance(pyramid), [video.boxes[index] for video, index in samples]
        )

        augmented = [
            augment_motion(video.read_motion(index), video.boxes[index], rng)
            for video, index in sample_key_frames(_MOTION_BATCH_FRACTION, rng)
        ]
        planes = stack_padded([planes for planes, _ in augmented], 0).to(device)
        return appearance_loss + compute_detection_loss(
            network.motion(planes), [boxes for _, boxes in augmented]
        )

    return run_training_loop(network, compute_loss, schedule, checkpoint_path, on_step)


def augment_motion(
    planes: Tensor, boxes: NDArray[np.float32], rng: np.random.Generator
) -> tuple[Tensor, NDArray[np.float32]]:
    """Randomly zoom, shift and flip motion planes (H, W, C), scale the flow and drop the body mask.

    Returns:
        The planes, and those of the transformed `boxes` (N, 4) that remain visible.
    """
    size = np.array(planes.shape[1::-1])
    zoom = np.exp(rng.uniform(-0.3, 0.3) + rng.uniform(-0.1, 0.1, 2))
    zoom[0] *= rng.choice([-1, 1])
    origin = (size - 1) / 2 * (1 - 1 / zoom) + rng.uniform(-10, 10, 2)
    columns, rows = (
        np.rint(start + 1 + np.arange(count) / factor).astype(int).clip(0, count + 1)
        for start, count, factor in zip(origin, size, zoom, strict=True)
    )
    gains = np.full(planes.shape[2], rng.random() > 0.15, np.float32)
    gains[:FLOW_PLANES] = np.tile(zoom * np.exp(rng.normal(0, 0.2)), FLOW_PLANES // 2)
    augmented = F.pad(planes, (0, 0, 1, 1, 1, 1))[rows][:, columns] * torch.from_numpy(gains)

    corners = (boxes.reshape(-1, 2, 2) - origin * MOTION_STRIDE) * zoom
    corners = np.sort(corners.clip(0, size * MOTION_STRIDE), 1)
    is_visible = np.ptp(corners, axis=1).min(1) > CELL_STRIDE * 0.75
    return augmented, corners[is_visible].reshape(-1, 4).astype(np.float32)


def compute_detection_loss(
    predictions: DensePredictions[Tensor], ground_truth: Sequence[NDArray[np.float32]]
) -> Tensor:
    """Return a focal loss on the scores plus the Laplace negative log-likelihood of the box edges.

    Args:
        ground_truth: The boxes (N, 4) of each image in the batch, in pixels.
    """
    centres = compute_cell_centres(*predictions.scores.shape[2:])
    targets = zip(*(_build_targets(centres, boxes) for boxes in ground_truth), strict=True)
    target_scores, target_boxes, box_weights = (
        torch.stack(target)[:, None].to(predictions.scores.device) for target in targets
    )

    scores, spreads = predictions.scores.clamp(1e-6, 1 - 1e-6), predictions.spreads
    cross_entropy = -target_scores * scores.log() - (1 - target_scores) * (-scores).log1p()
    box_sizes = (target_boxes[..., 2:] - target_boxes[..., :2]).clamp(min=CELL_STRIDE).tile(2)
    edge_loss = (predictions.boxes - target_boxes).abs() / box_sizes / spreads + spreads.log()
    # Beta-NLL (Seitzer et al., 2022): the unweighted likelihood underfits edges of large spread.
    box_loss = (edge_loss * spreads.detach().sqrt()).mean(-1)
    score_loss = _SCORE_LOSS_WEIGHT * cross_entropy * (scores - target_scores).abs()
    return (score_loss + _BOX_LOSS_WEIGHT * box_weights * box_loss).sum() / len(ground_truth)


def _build_targets(
    centres: Tensor, ground_truth: NDArray[np.float32]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's target score, its nearest box, and its weight in that box's loss."""

    def compute_gaussian(offsets: Tensor) -> Tensor:
        values = torch.exp(-2 * offsets.square().sum(-1))
        return values / values.max().clamp(min=1e-3)

    scores, max_centerness, weights = torch.zeros(3, *centres.shape[:2])
    boxes = torch.zeros(*centres.shape[:2], 4)
    for box in torch.from_numpy(ground_truth):
        offsets, half_size = centres - (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2
        peak = compute_gaussian(offsets / half_size.clamp(*_PEAK_RADIUS_RANGE_PX))
        scores = torch.maximum(scores, peak)
        offsets = offsets / half_size.clamp(min=CELL_STRIDE)
        centerness = compute_gaussian(offsets)
        is_assigned = (offsets.abs().amax(-1) <= 1) & (centerness > max_centerness)
        cell_weights = centerness[is_assigned] + 0.3
        boxes[is_assigned], weights[is_assigned] = box, cell_weights / cell_weights.sum()
        max_centerness[is_assigned] = centerness[is_assigned]
    return scores, boxes, weights
