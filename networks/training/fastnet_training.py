"""Trains Fast-Net on images with part maps."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tubeflow.networks.options import Schedule
from tubeflow.networks.segmentation.body_parts import MIRRORED_PARTS
from tubeflow.networks.segmentation.fastnet import FastNet
from tubeflow.networks.segmentation.pyramid_segmenter import compute_part_loss
from tubeflow.networks.training.training_loop import StepCallback, run_training_loop

#: The side of a training sample relative to the network's input, to allow random crops.
SAMPLE_MARGIN = 1.25


def fit_fastnet(
    network: FastNet,
    read_sample: Callable[[int], NDArray[np.uint8]],
    sample_count: int,
    schedule: Schedule,
    checkpoint_path: Path,
    on_step: StepCallback | None = None,
) -> list[float]:
    """Train `network` with random crops, horizontal flips and colour jitter.

    Args:
        read_sample: Returns the square sample (side, side, 4) at an index: RGB, then the part map.

    Returns:
        The loss of every step.
    """
    device = next(network.parameters()).device

    def sample_indices(side: int, rng: np.random.Generator) -> NDArray[np.int64]:
        start = rng.uniform(0, 0.2)
        fractions = np.linspace(start, start + rng.uniform(0.8, 1 - start), network.size)
        return np.rint(fractions * (side - 1)).astype(int)

    def sample_crop(rng: np.random.Generator) -> NDArray[np.uint8]:
        sample = read_sample(int(rng.integers(sample_count)))
        crop = sample[np.ix_(sample_indices(len(sample), rng), sample_indices(len(sample), rng))]
        if rng.random() < 0.5:
            crop = np.dstack([crop[:, ::-1, :3], MIRRORED_PARTS[crop[:, ::-1, 3]]])
        return crop

    def compute_loss(rng: np.random.Generator) -> Tensor:
        batch_size = schedule.batch
        crops = torch.from_numpy(np.stack([sample_crop(rng) for _ in range(batch_size)])).to(device)
        gains = 1 + 0.2 * torch.randn(batch_size, 1, 1, 1) + 0.07 * torch.randn(batch_size, 1, 1, 3)
        images = (crops[..., :3] * gains.to(device)).clamp(0, 255).permute(0, 3, 1, 2)
        return compute_part_loss(network(images).float(), 1 << crops[..., 3].int())

    return run_training_loop(network, compute_loss, schedule, checkpoint_path, on_step)
