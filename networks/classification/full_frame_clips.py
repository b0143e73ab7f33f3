"""The chained paper's clips and crops (section 4.3), and inference on them (section 4.4)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor, nn

from tubeflow.networks.batch_executor import enter_inference_mode
from tubeflow.networks.classification.chain import Chain
from tubeflow.networks.options import SNIPPET_FRAMES, NetworkOptions, Sampling
from tubeflow.networks.protocols import FullFrameClip
from tubeflow.networks.segmentation.body_parts import MIRRORED_PARTS, PART_COLOURS

#: (T, H, W, 7): RGB, the flow image and the part map.
StackedFrames = NDArray[np.uint8]
FrameIndices = NDArray[np.int64]

#: Frames from the start of one window to the start of the next.
WINDOW_STRIDE = 8
#: The centre and the corners, as (y, x) fractions of the margin around a crop.
CROP_POSITIONS = ((0.5, 0.5), (0, 0), (0, 1), (1, 0), (1, 1))
_CROP_BATCH_SIZE = {"cpu": 2, "cuda": 20}


def open_frame_stack(path: Path, options: NetworkOptions) -> StackedFrames:
    """Memory-map a file of raw frames of the shape `options.frame_stack_shape`."""
    return np.memmap(path, np.uint8, "r").reshape(-1, *options.frame_stack_shape)


def sample_windows(video_length: int, clip_length: int, sampling: Sampling) -> list[FrameIndices]:
    """Return the frame indices of each window of a video. Both lengths are in frames."""
    window_length = 2 * clip_length if sampling == "alternate" else clip_length
    starts = range(0, max(video_length - window_length, 0) + 1, WINDOW_STRIDE)
    rng = np.random.default_rng(video_length)
    return [sample_clip_frames(start, video_length, clip_length, sampling, rng) for start in starts]


def sample_clip_frames(
    start: int, video_length: int, clip_length: int, sampling: Sampling, rng: np.random.Generator
) -> FrameIndices:
    """Return the `clip_length` frame indices of one clip. A short video repeats frames.

    "scattered" and "segments" sample the whole video and ignore `start`.
    """
    if sampling == "scattered":
        return np.sort(rng.choice(video_length, clip_length, replace=video_length < clip_length))
    indices = start + np.arange(clip_length) * (2 if sampling == "alternate" else 1)
    if sampling == "segments":
        segment_count = -(-clip_length // SNIPPET_FRAMES)
        fractions = (np.arange(segment_count) + rng.random(segment_count)) / segment_count
        starts = (fractions * max(video_length - SNIPPET_FRAMES + 1, 1)).astype(int)
        indices = (starts[:, None] + np.arange(SNIPPET_FRAMES)).ravel()[:clip_length]
    return indices.clip(max=video_length - 1)


def crop_clip(
    clip: Tensor, side: int, position: tuple[float, float], is_flipped: bool, output_size: int
) -> dict[str, Tensor]:
    """Crop the same square from every cue of a clip.

    Args:
        clip: Stacked frames (T, H, W, 7).
        side: The side of the square in pixels.
        position: The square's position, as in `CROP_POSITIONS`.
        is_flipped: Whether to mirror it, which negates horizontal flow and swaps left and right.
        output_size: The side that the square is resized to.

    Returns:
        Images (3, T, output_size, output_size) under the keys "rgb", "flow" and "pose".
    """
    top, left = (
        round(fraction * (length - side))
        for fraction, length in zip(position, clip.shape[1:3], strict=True)
    )
    square, colours = clip[:, top : top + side, left : left + side], PART_COLOURS
    if is_flipped:
        square, colours = square.flip(2), PART_COLOURS[MIRRORED_PARTS]
    pose = torch.from_numpy(colours).to(clip.device)[square[..., 6].int()]
    planes = torch.cat([square[..., :6], pose], -1).permute(0, 3, 1, 2).float()
    if is_flipped:
        planes[:, 3] = 256 - planes[:, 3]
    if side != output_size:
        planes = F.interpolate(planes, output_size, mode="bilinear")
    return dict(zip(("rgb", "flow", "pose"), planes.transpose(0, 1).split(3), strict=True))


def stack_crops(crops: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Stack results of `crop_clip` into one batch (B, 3, T, H, W) per cue."""
    batches = {cue: torch.stack([crop[cue] for crop in crops]) for cue in crops[0]}
    return {cue: x.contiguous(memory_format=torch.channels_last_3d) for cue, x in batches.items()}


def compute_clip_logits(
    chain: Chain, clips: Sequence[StackedFrames], size: int, crop_count: int
) -> NDArray[np.float32]:
    """Return logits (links, clips, classes), averaged over `crop_count` crops of side `size`."""
    return _classify_crops(chain, _extract_crop_features(chain, clips, size, crop_count))


def _extract_crop_features(
    chain: Chain, clips: Sequence[StackedFrames], size: int, crop_count: int
) -> Tensor:
    """Return features (clips, crop_count, chain.feature_width)."""
    views = list(product(CROP_POSITIONS, (False, True)))[:crop_count]
    tensors = [torch.tensor(clip, device=chain.device) for clip in clips]
    features = []
    for batch in batched(product(tensors, views), _CROP_BATCH_SIZE[chain.device.type]):
        crops = stack_crops([crop_clip(clip, size, *view, size) for clip, view in batch])
        with enter_inference_mode(chain.device):
            features.append(chain.extract_features(crops).float())
    return torch.cat(features).unflatten(0, (len(clips), crop_count))


def _classify_crops(chain: Chain, features: Tensor) -> NDArray[np.float32]:
    """Return logits (links, clips, classes) of features (clips, crops, chain.feature_width)."""
    with enter_inference_mode(chain.device):
        logits = torch.stack(chain.classify_features(features.flatten(0, 1))).float()
    return logits.unflatten(1, features.shape[:2]).mean(2).cpu().numpy()


class ChainEnsemble(nn.ModuleList):
    """One chain for each value of `options.sampling`."""

    def __init__(self, chains: Sequence[Chain], options: NetworkOptions) -> None:
        super().__init__(chains)
        self.options = options

    def compute_logits(
        self, clips: Sequence[StackedFrames], crop_count: int, chain_index: int = 0
    ) -> NDArray[np.float32]:
        """Return one chain's logits (links, clips, classes), averaged over the crops."""
        chain = self[chain_index]
        assert isinstance(chain, Chain)
        return compute_clip_logits(chain, clips, self.options.size, crop_count)


@dataclass(frozen=True)
class FullFrameExtractor:
    """A `FeatureExtractor`: the last link's logits, averaged over the crops of side `size`.

    The streams' own features would take 245 kB a window.
    """

    chain: Chain
    size: int

    def extract_embeddings(self, clips: Sequence[FullFrameClip]) -> NDArray[np.float32]:
        """Return embeddings (N, class_count) of clips with one crop count."""
        frames = [clip.frames for clip in clips]
        features = _extract_crop_features(self.chain, frames, self.size, clips[0].crop_count)
        return _classify_crops(self.chain, features)[-1]


class FullFrameScorer:
    """An `ActionScorer` of the trained labels."""

    def compute_logits(
        self, embeddings: NDArray[np.float32], times_s: NDArray[np.float64]
    ) -> NDArray[np.float32]:
        """Return the embeddings, which are logits."""
        return embeddings

    def compute_probabilities(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the softmax of each row."""
        return softmax(logits, 1)
