"""The action tube, and the IoU of boxes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False, slots=True)
class Tube:
    """One action of one person: a box on every frame of ``range(start_frame, stop_frame)``.

    Ground-truth tubes have scores of 1.

    Raises:
        ValueError: If ``boxes`` and ``scores`` are empty or their shapes do not match.
    """

    label: int
    score: float
    start_frame: int
    boxes: NDArray[np.float32]
    """(n, 4) corners x1, y1, x2, y2 in pixels."""
    scores: NDArray[np.float32]
    """(n,) the label's score on each frame."""
    actor_id: int = 0
    """Shared by the tubes of one person within a video."""

    def __post_init__(self) -> None:
        boxes = np.asarray(self.boxes, np.float32)
        scores = np.asarray(self.scores, np.float32)
        if scores.ndim != 1 or not len(scores) or boxes.shape != (len(scores), 4):
            raise ValueError(
                "A tube needs boxes (n, 4) and scores (n,) for at least one frame, "
                f"not {boxes.shape} and {scores.shape}."
            )
        if boxes is not self.boxes or scores is not self.scores:
            object.__setattr__(self, "boxes", boxes)
            object.__setattr__(self, "scores", scores)

    @property
    def stop_frame(self) -> int:
        """The first frame after the tube."""
        return self.start_frame + len(self.boxes)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Tube)
            and (self.label, self.score, self.start_frame, self.actor_id)
            == (other.label, other.score, other.start_frame, other.actor_id)
            and np.array_equal(self.boxes, other.boxes)
            and np.array_equal(self.scores, other.scores)
        )

    def __repr__(self) -> str:
        return (
            f"Tube(label={self.label}, score={self.score:.3f}, "
            f"frames={self.start_frame}:{self.stop_frame}, actor_id={self.actor_id})"
        )


def compute_paired_iou(a: ArrayLike, b: ArrayLike, padding: float = 0.0) -> NDArray[np.float64]:
    """Compute the elementwise IoU of two broadcastable arrays of boxes (..., 4).

    ``padding`` is added to every width and height. Two empty boxes have IoU 0.
    """
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    intersection_size = (
        np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + padding
    )
    intersection = np.maximum(intersection_size, 0).prod(-1)
    area_a, area_b = ((boxes[..., 2:] - boxes[..., :2] + padding).prod(-1) for boxes in (a, b))
    union = area_a + area_b - intersection
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)


def box_iou(a: ArrayLike, b: ArrayLike) -> NDArray[np.float64]:
    """Compute the intersection over union of every pair of boxes.

    Args:
        a: Corners (N, 4) as x1, y1, x2, y2.
        b: Corners (M, 4).

    Returns:
        The IoU matrix (N, M).
    """
    return compute_paired_iou(np.reshape(a, (-1, 1, 4)), np.reshape(b, (1, -1, 4)))
