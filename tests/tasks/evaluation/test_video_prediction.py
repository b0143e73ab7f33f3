import numpy as np

from tubeflow.networks.classification.full_frame_clips import sample_windows
from tubeflow.tasks.evaluation.video_prediction import compute_frame_scores, find_segments


def test_segment_spans_frames_whose_score_reaches_threshold():
    windows = sample_windows(51, 16, "consecutive")
    logits = np.array([[9, 0], [9, 0], [0, 20], [0, 20], [0, 20]], "f4")
    segments = find_segments(compute_frame_scores(logits, windows, 51), 0.5)
    intervals = [(tube.label, tube.start_frame, tube.stop_frame) for tube in segments]
    assert intervals == [(0, 0, 16), (1, 16, 51)]
