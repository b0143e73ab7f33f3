"""A person's clip of part maps and flow during one window, for the default preset's streams."""

import numpy as np
from numpy.typing import NDArray

import tvl1
from tubeflow.networks.classification.person_clip import CLIP_FRAMES, CLIP_SIZE, VIEW_SIZE
from tubeflow.networks.protocols import PersonClip
from tubeflow.networks.segmentation.body_parts import PART_NAMES
from tubeflow.tasks.inference.windows import TrackWindow, Window
from tubeflow.tasks.preprocessing.frame_sampling import SHORT_SIDE
from tubeflow.tasks.preprocessing.optical_flow import dequantize_flow
from tubeflow.tasks.tracking.person_detection import PersonDetection

# The side of the streams' input, relative to the extent of the track's boxes.
_VIEW_SCALE = 1.1
# Parts count as the person's up to this fraction of the box's size outside the box.
_MASK_MARGIN = 0.1
_FIRST_LIMB = PART_NAMES.index("right upper arm")
# Flow between frames that are further apart is scaled down to this time, which the streams know.
_MAX_FRAME_INTERVAL_S = 1 / 23


def extract_person_clip(window: Window, track: TrackWindow) -> PersonClip[NDArray]:
    """Crop one static square around all of the track's boxes, which preserves translation."""
    frames = window.frames
    height, width = frames[0].parts.shape
    # The last frame is excluded: its flow leaves the window, and may cross a cut.
    indices = np.linspace(0, max(len(frames) - 2, 0), CLIP_FRAMES).round().astype(int)
    boxes = track.boxes[indices]
    top_left, bottom_right = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    side = (bottom_right - top_left).max() * _VIEW_SCALE * CLIP_SIZE / VIEW_SIZE
    steps = (np.arange(CLIP_SIZE)[:, None] + 0.5) / CLIP_SIZE - 0.5
    x, y = ((top_left + bottom_right) / 2 + side * steps).T
    pixels = y.clip(0, height - 1).astype(int)[:, None] * width + x.clip(0, width - 1).astype(int)

    margin = _MASK_MARGIN * (boxes[:, 2:] - boxes[:, :2])
    left, top = np.maximum(boxes[:, :2] - margin, 0).T[..., None]
    right, bottom = np.minimum(boxes[:, 2:] + margin, (width, height)).T[..., None]
    person_mask = ((top <= y) & (y < bottom))[:, :, None] & ((left <= x) & (x < right))[:, None]
    parts = np.stack([frames[index].parts.take(pixels) for index in indices]) * person_mask

    # The median flow of the border estimates camera motion. The rest is scaled by crop size.
    flow = dequantize_flow(
        np.stack([frames[i].flow.reshape(-1, 2).take(pixels, 0) for i in indices])
    )
    border = np.concatenate([flow[:, 0], flow[:, -1], flow[:, :, 0], flow[:, :, -1]], 1)
    flow -= np.tile(np.median(border, 1)[:, None, None], (CLIP_SIZE, 1))  # Whole rows are faster.
    flow *= np.float32(SHORT_SIDE / side)
    frame_interval_s = (frames[-1].start_s - frames[0].start_s) / max(len(frames) - 1, 1)
    flow /= np.float32(max(frame_interval_s / _MAX_FRAME_INTERVAL_S, 1))

    embeddings = np.array([person.appearance for person in track.people])
    appearance = np.stack([embeddings.mean(0), embeddings[-1] - embeddings[0]])
    detected_fraction = len(track.people) / min(len(window.intervals) + 1, len(frames))
    outline = _compute_box_statistics(track.people, detected_fraction, min(height, width))
    travel = _compute_flow_statistics(flow, parts)
    return PersonClip(parts, tvl1.flow_image(flow), appearance, outline, travel)


def _compute_box_statistics(
    people: list[PersonDetection], detected_fraction: float, short_side: int
) -> NDArray[np.float32]:
    """Return `PersonClip.outline`, which is invariant to a horizontal flip."""
    boxes = np.array([person.box for person in people])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    log_aspects = np.log(widths / heights)
    left, top, right, bottom = (boxes[-1] - boxes[0]) / np.sqrt(widths * heights).mean()
    changes = [top, bottom, abs(top), abs(bottom), abs(left + right), right - left, bottom - top]
    return np.array(
        [
            np.mean([person.confidence for person in people]), detected_fraction,
            *np.log([widths.mean() / short_side, heights.mean() / short_side]), log_aspects.mean(),
            *np.arcsinh(4 * np.array([*changes, log_aspects.std()])),
        ],
        np.float32,
    )  # fmt: skip


def _compute_flow_statistics(
    flow: NDArray[np.floating], parts: NDArray[np.uint8]
) -> NDArray[np.float32]:
    """Return `PersonClip.travel`: temporal statistics of the mean flow of body, trunk and limbs."""
    u, v = flow[..., 0], flow[..., 1]
    motion = np.stack([u, v, np.sqrt(u * u + v * v)], -1)
    masks = np.stack([parts > 0, (parts > 0) & (parts < _FIRST_LIMB), parts >= _FIRST_LIMB], 1)
    masks = masks.reshape(CLIP_FRAMES, 3, -1).astype(np.float32)
    sums = masks @ motion.clip(-8, 8).reshape(CLIP_FRAMES, -1, 3)
    flow_x, flow_y, speed = np.moveaxis(sums / (masks.sum(2, keepdims=True) + 1), 2, 0)
    first_half_y, second_half_y = (half.mean(0) for half in np.split(flow_y, 2))
    statistics = [
        flow_y.mean(0), abs(flow_x.mean(0)), speed.mean(0), flow_y.std(0), flow_x.std(0),
        second_half_y - first_half_y, flow_y.max(0), flow_y.min(0),
    ]  # fmt: skip
    return np.arcsinh(2 * np.concatenate(statistics), dtype=np.float32)
