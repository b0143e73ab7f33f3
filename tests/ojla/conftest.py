import numpy as np
import pytest


@pytest.fixture(scope="session")
def generate_detections():
    """Return a generator of detections with crossings, misses, label changes and tied values."""

    def generate_rows(seed, frame_count=60, person_count=5, class_count=3):
        rng = np.random.default_rng(seed)
        corners = rng.integers(0, 60, (1, person_count, 2))
        corners = corners + rng.integers(-3, 4, (frame_count, person_count, 2)).cumsum(0)
        boxes = np.concatenate([corners, corners + np.array([30, 50])], 2).astype(np.float32)
        shape = person_count, class_count
        segment_scores = rng.choice([0, 0, 0.25, 0.95], (frame_count // 12 + 1, *shape))
        scores = np.repeat(segment_scores, 12, 0)[:frame_count]
        scores *= rng.choice([1, 1, 1, 0.5], (frame_count, *shape))
        is_detected = rng.random((frame_count, person_count)) < 0.85
        is_detected[rng.integers(frame_count) :][: rng.integers(35)] = False
        frames = np.nonzero(is_detected)[0]
        return frames, boxes[is_detected], scores[is_detected].astype(np.float32)

    return generate_rows
