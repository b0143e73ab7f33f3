"""Runs a chain on a whole video, for classification and temporal detection."""

from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file
from scipy import ndimage
from scipy.special import softmax

from ojla import Tube
from tubeflow.networks.classification.chain import Chain
from tubeflow.networks.classification.full_frame_clips import (
    ChainEnsemble,
    open_frame_stack,
    sample_windows,
)
from tubeflow.networks.classification.person_clip import crop_centre
from tubeflow.networks.options import TestingOptions
from tubeflow.networks.protocols import PersonClip
from tubeflow.tasks.evaluation.classification_metrics import VideoPrediction
from tubeflow.tasks.preprocessing.cue_extractor import FrameProgress
from tubeflow.tasks.preprocessing.frame_stacks import FrameStack
from tubeflow.tasks.training.target_assignment import NO_ACTION

# A frame contains a person if body parts cover at least this fraction of its pixels.
_MIN_BODY_FRACTION = 0.002
_PART_MAP_CHANNEL = 6
_GPU_WINDOW_BATCH_SIZE = 8


@torch.inference_mode()
def predict_from_person_clips(chain: Chain, clip_path: Path) -> VideoPrediction:
    """Classify a video from those clips in the cache file `clip_path` that match ground truth."""
    arrays = load_file(clip_path)
    actor_indices = np.flatnonzero(arrays.get("labels", np.empty(0)) != NO_ACTION)
    if not len(actor_indices):
        return VideoPrediction()
    device = next(chain.parameters()).device
    clips = PersonClip(
        *(torch.from_numpy(arrays[name][actor_indices]).to(device) for name in PersonClip._fields)
    )
    action_logits = torch.stack(chain(crop_centre(clips)))[..., :-1]  # Without "no action".
    return VideoPrediction.aggregate_logits([action_logits.cpu().numpy()])


def predict_from_frame_stack(
    ensemble: ChainEnsemble, frame_stack: FrameStack, testing: TestingOptions,
    progress: FrameProgress,
) -> VideoPrediction:  # fmt: skip
    """Classify a video and detect its actions in time (section 4.4 of the chained paper).

    Temporal detection uses only the ensemble's first chain.

    Args:
        progress: Called with 0 after each batch, to reset the stall timeout.
    """
    options = ensemble.options
    frames = open_frame_stack(frame_stack.path, options)
    batch_size = _GPU_WINDOW_BATCH_SIZE if next(ensemble.parameters()).is_cuda else 1
    windows_by_chain = [
        sample_windows(len(frames), options.frames, sampling) for sampling in options.sampling
    ]
    logits = []
    for chain_index, windows in enumerate(windows_by_chain):
        batch_logits = []
        for batch in batched(windows, batch_size):
            clips = [frames[window] for window in batch]
            batch_logits.append(ensemble.compute_logits(clips, testing.crops, chain_index))
            progress(0)
        logits.append(np.concatenate(batch_logits, 1))
    has_person = np.array(
        [(frame[..., _PART_MAP_CHANNEL] > 0).mean() >= _MIN_BODY_FRACTION for frame in frames]
    )
    scores = compute_frame_scores(logits[0][-1], windows_by_chain[0], len(frames))
    source_scores = (scores * has_person[:, None]).repeat(frame_stack.step, 0)
    return VideoPrediction.aggregate_logits(logits, find_segments(source_scores, testing.threshold))


def compute_frame_scores(
    logits: NDArray[np.float32], windows: list[NDArray[np.int64]], frame_count: int
) -> NDArray[np.float32]:
    """Apply softmax to the mean logits of the windows that span each frame.

    Args:
        logits: Shape (window_count, class_count).
        windows: Each window's frame indices, in increasing order.

    Returns:
        Shape (frame_count, class_count). A frame in no window repeats the previous frame.
    """
    sums, counts = np.zeros((frame_count, logits.shape[1]), np.float32), np.zeros(frame_count)
    for window_logits, window in zip(logits, windows, strict=True):
        sums[window[0] : window[-1] + 1] += window_logits
        counts[window[0] : window[-1] + 1] += 1
    indices = np.maximum.accumulate(np.where(counts > 0, np.arange(frame_count), 0))
    return softmax(sums[indices] / counts[indices, None].clip(1), 1)


def find_segments(scores: NDArray[np.float32], threshold: float) -> list[Tube]:
    """Return a tube with placeholder boxes for each interval where a class reaches `threshold`.

    Args:
        scores: Probabilities of shape (frame_count, class_count).
    """
    segments = []
    for label in np.flatnonzero(scores.max(0) >= threshold):
        for (interval,) in ndimage.find_objects(ndimage.label(scores[:, label] >= threshold)[0]):
            values = scores[interval, label].astype(np.float32)
            boxes = np.tile(np.array([0, 0, 1, 1], np.float32), (len(values), 1))
            segments.append(
                Tube(int(label), float(values.mean()), interval.start, boxes, values, 0)
            )
    return segments
