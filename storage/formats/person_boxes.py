"""Imported person boxes. Workers unpickle them, so this module does not import pandas."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PersonBoxes:
    """The N person boxes of one video, sorted by frame.

    Attributes:
        frames: 0-based source frame indices, (N,).
        boxes: x1, y1, x2, y2 in pixels, (N, 4). They may extend beyond the frame.
        scores: Confidences from 0 to 1, (N,).
        actor_ids: Non-negative IDs, (N,), unique within a frame. None for untracked detections.
    """

    frames: NDArray[np.int32]
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    actor_ids: NDArray[np.int32] | None = None

    def __len__(self) -> int:
        return len(self.frames)

    def compute_digest(self) -> str:
        """Hash the arrays to 32 hex digits, for a cache key."""
        digest = hashlib.sha256(str(len(self)).encode())
        for array in (self.frames, self.boxes, self.scores, self.actor_ids):
            digest.update(b"" if array is None else array.tobytes())
        return digest.hexdigest()[:32]
