"""Trains the chain, on person clips or on full-frame clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tubeflow.networks.classification.chain import Chain, chain_loss
from tubeflow.networks.classification.full_frame_clips import (
    CROP_POSITIONS,
    crop_clip,
    open_frame_stack,
    sample_clip_frames,
    stack_crops,
)
from tubeflow.networks.classification.full_frame_streams import (
    build_full_frame_chain,
    load_pretrained_streams,
)
from tubeflow.networks.classification.person_clip import CLIP_FRAMES, CLIP_SIZE, VIEW_SIZE
from tubeflow.networks.options import NetworkOptions, Sampling, Schedule, TrainingOptions
from tubeflow.networks.protocols import PersonClip
from tubeflow.networks.segmentation.body_parts import MIRRORED_PARTS
from tubeflow.networks.training.training_loop import (
    StepCallback,
    get_rank_and_world_size,
    run_training_loop,
)

_NO_ACTION_FRACTION = 0.2
_LABEL_SMOOTHING = 0.05
# The side of a full-frame training crop, as a fraction of the frame height.
_CROP_SCALES = (1, 0.875, 0.75)


def fit_chain(
    chain: Chain,
    clips: Sequence[PersonClip[NDArray]],
    labels: NDArray[np.int64],
    schedule: Schedule,
    checkpoint_path: Path,
    on_step: StepCallback | None = None,
) -> list[float]:
    """Train all streams jointly on person clips, sampling every action equally often.

    Args:
        labels: The class index of each clip. The chain's last class is no action.

    Returns:
        The loss of every step.
    """
    device = next(chain.parameters()).device
    chain.to(memory_format=torch.channels_last_3d)
    clip_counts = np.bincount(labels)
    action_weight = (1 - _NO_ACTION_FRACTION) / np.count_nonzero(clip_counts)
    class_weights = np.full(chain.class_count, action_weight)
    class_weights[-1] = _NO_ACTION_FRACTION
    clip_weights = class_weights[labels] / clip_counts[labels]

    def compute_loss(rng: np.random.Generator) -> Tensor:
        indices = rng.choice(len(clips), schedule.batch, p=clip_weights / clip_weights.sum())
        fields = zip(*(augment_clip(clips[index], rng) for index in indices), strict=True)
        batch = PersonClip(*(torch.from_numpy(np.stack(field)).to(device) for field in fields))
        targets = torch.from_numpy(labels[indices]).to(device)
        return chain_loss(chain(batch), targets, _LABEL_SMOOTHING)

    return run_training_loop(chain, compute_loss, schedule, checkpoint_path, on_step)


def augment_clip(clip: PersonClip[NDArray], rng: np.random.Generator) -> PersonClip[NDArray]:
    """Apply one random space-time crop and horizontal flip to parts and flow; scale the flow."""

    def sample_indices(count: int, extent: float, axis_size: int) -> NDArray[np.int64]:
        start = rng.uniform(min(0, axis_size - extent), max(0, axis_size - extent))
        positions = start + (np.arange(count) + 0.5) * extent / count
        return positions.clip(0, axis_size - 1).astype(int)

    side = VIEW_SIZE * rng.uniform(0.85, 1.15)
    frames = sample_indices(CLIP_FRAMES, CLIP_FRAMES * rng.uniform(0.75, 1.15), CLIP_FRAMES)
    rows, columns = (
        sample_indices(VIEW_SIZE, side * rng.uniform(0.92, 1.08), CLIP_SIZE) for _ in "yx"
    )
    parts, flow = (cue[frames].take(rows, 1).take(columns, 2) for cue in (clip.parts, clip.flow))
    flow = (flow - np.float32(128)) * np.float32(np.exp(rng.normal(0, 0.25)))
    if rng.random() < 0.5:
        parts = MIRRORED_PARTS[parts[:, :, ::-1]]
        flow = flow[:, :, ::-1] * np.array([-1, 1, 1], "f4")
    return clip._replace(parts=parts, flow=(flow + 128).clip(0, 255))


@dataclass(frozen=True)
class FullFrameTrainingJob:
    """Section 4.3: trains all streams of one full-frame chain jointly, in `run_distributed`.

    Attributes:
        windows: (window_count, 3): the frame stack's index, the start frame and the class index.
        initial_weights_path: A checkpoint that initializes every stream.
    """

    frame_stack_paths: Sequence[Path]
    windows: NDArray[np.int64]
    class_count: int
    options: NetworkOptions
    sampling: Sampling
    schedule: TrainingOptions
    initial_weights_path: Path | None
    checkpoint_path: Path

    def __call__(
        self, device: torch.device, on_step: StepCallback | None
    ) -> tuple[Chain, list[float]]:
        """Train on this rank's slice of each batch; return the chain and the loss of every step."""
        options, schedule = self.options, self.schedule
        rank, world_size = get_rank_and_world_size()
        torch.manual_seed(schedule.seed)
        chain = build_full_frame_chain(self.class_count, options)
        if self.initial_weights_path:
            load_pretrained_streams(chain, self.initial_weights_path)
        chain.to(device)

        def sample_crop(window: NDArray[np.int64], rng: np.random.Generator) -> dict[str, Tensor]:
            stack = open_frame_stack(self.frame_stack_paths[window[0]], options)
            frames = sample_clip_frames(window[1], len(stack), options.frames, self.sampling, rng)
            side = round(stack.shape[1] * rng.choice(_CROP_SCALES))
            position = CROP_POSITIONS[rng.integers(len(CROP_POSITIONS))]
            clip = torch.from_numpy(stack[frames]).to(device)
            return crop_clip(clip, side, position, rng.random() < 0.5, options.size)

        def compute_loss(rng: np.random.Generator) -> Tensor:
            windows = rng.choice(self.windows, schedule.batch)[rank::world_size]
            generators = rng.spawn(schedule.batch)[rank::world_size]
            batch = stack_crops(list(map(sample_crop, windows, generators)))
            return chain_loss(chain(batch), torch.tensor(windows[:, 2], device=device))

        losses = run_training_loop(chain, compute_loss, schedule, self.checkpoint_path, on_step)
        return chain, losses
