"""One person on one image: the geometry of their body parts, and the crop for the image encoder."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tubeflow.networks.segmentation.body_parts import PART_NAMES

_GROUP_NAMES = ("face", "torso", "upper arm", "hand", "thigh", "foot")
_MERGED_PARTS = {"neck": "face", "forearm": "hand", "shin": "foot"}
#: The side of a crop, which is the image encoder's.
CROP_SIDE = 224
_SAMPLE_COUNT = 32
_EDGE_FRACTION = 0.015
_PADDING_COLOUR = (124, 116, 104)


def _find_group(part_name: str) -> int:
    name = part_name.removeprefix("left ").removeprefix("right ")
    return _GROUP_NAMES.index(_MERGED_PARTS.get(name, name))


#: For each part, a one-hot row over the groups. The background's row is zero.
_GROUP_MASKS = np.eye(len(_GROUP_NAMES) + 1, len(_GROUP_NAMES), dtype=np.float32)[
    [len(_GROUP_NAMES), *map(_find_group, PART_NAMES[1:])]
]


def compute_pose_descriptor(parts: NDArray[np.uint8], box: NDArray) -> NDArray[np.float32]:
    """Measure where each group of body parts lies within a box. Mirroring changes no value.

    Args:
        parts: The part map (H, W).
        box: x1, y1, x2, y2 in its pixels.

    Returns:
        (POSE_WIDTH,) values: the box's log aspect ratio, three flags for a box at the image's edge,
        and each group's area, centre and spread.
    """
    limits = np.array(parts.shape[::-1])
    size = np.maximum(box[2:] - box[:2], 1e-3)
    steps = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
    columns, rows = (box[:2] + steps[:, None] * size).clip(0, limits - 1).astype(int).T
    masks = _GROUP_MASKS[parts[rows[:, None], columns]]
    counts = masks.sum((0, 1))
    values = [np.sqrt(counts) / _SAMPLE_COUNT]
    for profile in masks.sum(0), masks.sum(1):
        weights = profile / (counts + 2)  # a group of a few samples is drawn toward the centre
        centre = (steps - 0.5) @ weights
        spread = np.sqrt((((steps - 0.5)[:, None] - centre) ** 2 * weights).sum(0))
        values += [centre, spread]
    values[1] = abs(values[1])
    left, top = box[:2] < _EDGE_FRACTION * limits
    right, bottom = box[2:] > (1 - _EDGE_FRACTION) * limits
    outline = [np.log(size[0] / size[1]), top, bottom, left or right]
    return np.concatenate([outline, *values], dtype=np.float32)


def crop_person(image: NDArray[np.uint8], box: NDArray, side: int) -> NDArray[np.uint8]:
    """Crop a person with a margin that shows what they hold, but few of their neighbours.

    Args:
        image: RGB (H, W, 3).
        box: x1, y1, x2, y2 in its pixels.
        side: The side of the result, which is padded to a square.
    """
    limits = np.array(image.shape[1::-1])
    size = np.maximum(box[2:] - box[:2], 1)
    region = 1.1 * size + 0.3 * np.sqrt(size.prod())
    region = np.maximum(region, 0.6 * region.max())
    centre = (box[:2] + box[2:]) / 2
    start = (centre - region / 2).clip(0, limits - 1).astype(int)
    stop = np.ceil(centre + region / 2).clip(start + 1, limits).astype(int)
    width, height = np.maximum(np.round((stop - start) * side / (stop - start).max()), 1).astype(
        int
    )
    crop = Image.fromarray(image[start[1] : stop[1], start[0] : stop[0]])
    square = Image.new("RGB", (side, side), _PADDING_COLOUR)
    crop = crop.resize((width, height), Image.Resampling.BICUBIC)
    square.paste(crop, ((side - width) // 2, (side - height) // 2))
    return np.asarray(square)
