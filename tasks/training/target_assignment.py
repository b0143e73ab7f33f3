"""Assigns the labels and boxes of ground-truth tubes to the tracked people of a video."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ojla import Tube, box_iou
from tubeflow.tasks.inference.person_clips import extract_person_clip
from tubeflow.tasks.inference.windows import Window
from tubeflow.tasks.tracking.person_detection import Boxes, PersonDetection

NO_ACTION = -1
# The threshold is low because some data sets annotate boxes much wider than the body.
_MIN_ACTOR_IOU = 0.3
# The minimum fraction of a window's frames that a tube must cover to assign its label.
_MIN_TEMPORAL_COVERAGE = 0.5


def build_labelled_clips(
    windows: Iterable[Window], ground_truth: Sequence[Tube]
) -> dict[str, NDArray]:
    """Build the training examples of the chain and of the box head.

    In each window, a tube labels the track with the highest mean IoU. A track that matches tubes
    of several labels gives one clip per label. A track that overlaps a tube without matching it is
    ambiguous and gives no clip; any other track is labelled `NO_ACTION`.

    Args:
        ground_truth: Tubes with boxes at the working size.

    Returns:
        The fields of `PersonClip` and `labels`, with a row per clip; and `queries`, `boxes` and
        `ground_truth_boxes`, with a row per DETR detection of an actor, from the tube with the
        highest IoU. A field without rows is omitted.
    """
    rows: dict[str, list] = defaultdict(list)
    box_targets: dict[PersonDetection, tuple[float, Boxes]] = {}
    for window in windows:
        if not (tracks := window.tracks):
            continue
        frames = np.array([frame.index for frame in window.frames])
        background_tracks = set(range(len(tracks)))
        labels_by_track: dict[int, set[int]] = defaultdict(set)
        for tube, is_covered, boxes in _find_overlapping_tubes(ground_truth, frames):
            ious = [box_iou(track.boxes[is_covered], boxes).diagonal().mean() for track in tracks]
            background_tracks -= {index for index, iou in enumerate(ious) if iou >= _MIN_ACTOR_IOU}
            best_index, best_iou = int(np.argmax(ious)), max(ious)
            if best_iou >= _MIN_ACTOR_IOU and is_covered.mean() >= _MIN_TEMPORAL_COVERAGE:
                labels_by_track[best_index].add(tube.label)
                boxes_by_frame = dict(zip(frames[is_covered], boxes, strict=True))
                for person in tracks[best_index].people:
                    box = boxes_by_frame.get(person.frame_index)
                    if box is None or person.query_embedding is None:
                        continue
                    if person not in box_targets or best_iou > box_targets[person][0]:
                        box_targets[person] = best_iou, box
        background_labels = {index: {NO_ACTION} for index in sorted(background_tracks)}
        for index, labels in (background_labels | labels_by_track).items():
            fields = extract_person_clip(window, tracks[index])._asdict()
            for label in sorted(labels):
                for name, value in {**fields, "labels": label}.items():
                    rows[name].append(value)
    for person, (_, box) in box_targets.items():
        rows["queries"].append(person.query_embedding)
        rows["boxes"].append(person.box)
        rows["ground_truth_boxes"].append(box)
    return {name: np.stack(values) for name, values in rows.items()}


def _find_overlapping_tubes(
    tubes: Sequence[Tube], frames: NDArray[np.int64]
) -> Iterator[tuple[Tube, NDArray[np.bool_], Boxes]]:
    """Yield each tube that covers any of `frames`, the mask of those frames, and its boxes."""
    for tube in tubes:
        is_covered = (tube.start_frame <= frames) & (frames < tube.stop_frame)
        if is_covered.any():
            yield tube, is_covered, tube.boxes[frames[is_covered] - tube.start_frame]
