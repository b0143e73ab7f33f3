"""The label-independent results of a video: its person tracks and their embeddings."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tracks:
    """One row per person and source frame, ordered by `actor_ids` and then by `frames`.

    Each actor's frames are consecutive and lie in one shot, unless the IDs were imported.
    """

    actor_ids: NDArray[np.int32]
    frames: NDArray[np.int32]
    #: (N, 4): x1, y1, x2, y2 in the pixels of the video as a player shows it.
    boxes: NDArray[np.float32]
    #: The detector's confidence, interpolated between key frames.
    scores: NDArray[np.float32]
    #: When each frame is displayed.
    start_s: NDArray[np.float64]
    stop_s: NDArray[np.float64]
    shots: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.frames)


@dataclass(frozen=True, eq=False)
class Embeddings:
    """One row per person and window, ordered by `actor_ids` and then by `start_frames`.

    Windows are half-open, overlap by about half, and lie within their track.
    """

    actor_ids: NDArray[np.int32]
    start_frames: NDArray[np.int32]
    stop_frames: NDArray[np.int32]
    start_s: NDArray[np.float64]
    stop_s: NDArray[np.float64]
    #: (N, embedding_size). The model's architecture defines the entries.
    vectors: NDArray[np.float16]

    def __len__(self) -> int:
        return len(self.start_frames)
