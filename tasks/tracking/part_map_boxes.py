"""Person boxes from a part map alone, as in section 5.3 of the chained paper."""

import numba
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from tubeflow.networks.segmentation.body_parts import PART_NAMES

_FACE, _TORSO = PART_NAMES.index("face"), PART_NAMES.index("torso")
_DILATION_SIZE = 5
# A seed's minimum area in pixels, and as a fraction of the largest seed of its component.
_MIN_SEED_AREA = 12
_MIN_SEED_FRACTION = 0.2
_PART_COUNT_FOR_FULL_CONFIDENCE = 6


def compute_part_map_boxes(
    parts: NDArray[np.uint8],
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Split a part map (H, W) into people.

    The faces of a connected component, or its torsos if there are more of those, are the seeds.
    Each pixel is assigned to the seed at the least geodesic distance.

    Returns:
        Boxes (N, 4), and confidences (N,) that increase with the number of visible parts.
    """
    foreground = ndimage.maximum_filter(parts > 0, _DILATION_SIZE)
    components, _ = ndimage.label(foreground)
    person_ids = np.zeros(parts.shape, np.int32)
    for component_id, region in enumerate(ndimage.find_objects(components), 1):
        component = parts[region] * (components[region] == component_id)
        for seed in max((_find_seeds(component == part) for part in (_FACE, _TORSO)), key=len):
            person_ids[region][seed] = person_ids.max() + 1
    _grow_regions(person_ids, foreground)
    person_ids *= parts > 0

    boxes, confidences = [], []
    for person_id, (rows, columns) in enumerate(ndimage.find_objects(person_ids), 1):
        visible_parts = np.unique(parts[rows, columns][person_ids[rows, columns] == person_id])
        boxes.append((columns.start, rows.start, columns.stop, rows.stop))
        confidences.append(min(len(visible_parts) / _PART_COUNT_FOR_FULL_CONFIDENCE, 1))
    return np.array(boxes, np.float32).reshape(-1, 4), np.array(confidences, np.float32)


def _find_seeds(mask: NDArray[np.bool_]) -> list[NDArray[np.bool_]]:
    """Return a mask for each connected component of `mask` that reaches the minimum area."""
    components, _ = ndimage.label(ndimage.maximum_filter(mask, _DILATION_SIZE))
    components *= mask
    areas = np.bincount(components.ravel())[1:]
    min_area = max(_MIN_SEED_AREA, _MIN_SEED_FRACTION * areas.max(initial=0))
    return [components == index + 1 for index in np.flatnonzero(areas >= min_area)]


@numba.njit(cache=True, nogil=True)
def _grow_regions(person_ids: NDArray[np.int32], foreground: NDArray[np.bool_]) -> None:
    """Extend the non-zero regions of `person_ids` through `foreground`, breadth first, in place."""
    height, width = person_ids.shape
    queue = [(y, x) for y in range(height) for x in range(width) if person_ids[y, x]]
    queue_index = 0
    while queue_index < len(queue):
        y, x = queue[queue_index]
        queue_index += 1
        for row in range(max(y - 1, 0), min(y + 2, height)):
            for column in range(max(x - 1, 0), min(x + 2, width)):
                if foreground[row, column] and not person_ids[row, column]:
                    person_ids[row, column] = person_ids[y, x]
                    queue.append((row, column))
