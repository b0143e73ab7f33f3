"""The baseline linkers for the OJLA benchmarks."""

from dataclasses import dataclass, field

import numpy as np
import supervision as sv

import ojla


def split_by_frame(detections, frame_range=None):
    """Return (boxes, scores) for each frame."""
    frame_range = frame_range or range(detections.frames.max() + 1)
    masks = (detections.frames == frame for frame in frame_range)
    return [(detections.boxes[mask], detections.scores[mask]) for mask in masks]


def convert_to_supervision(frames):
    """Convert each frame's (boxes, scores) to the input of the `trackers` package."""
    return [
        sv.Detections(boxes, confidence=scores.max(1), class_id=scores.argmax(1))
        for boxes, scores in frames
    ]


def _interpolate_boxes(frames, boxes, start_frame, stop_frame):
    all_frames = np.arange(start_frame, stop_frame)
    return np.stack([np.interp(all_frames, frames, column) for column in np.transpose(boxes)], -1)


def link_best_box_per_class(detections):
    """Return one tube per class through each frame's best box, with its mean score in the clip."""
    tubes, frame_count = [], detections.frames.max() + 1
    for label in np.flatnonzero(detections.scores.any(0)):
        rows = np.argsort(-detections.scores[:, label], kind="stable")
        rows = rows[detections.scores[rows, label] > 0]
        frames, best_indices = np.unique(detections.frames[rows], return_index=True)
        scores = np.zeros(frame_count)
        scores[frames] = detections.scores[rows[best_indices], label]
        boxes = _interpolate_boxes(frames, detections.boxes[rows[best_indices]], 0, frame_count)
        tubes.append(ojla.Tube(int(label), float(scores.mean()), 0, boxes, scores))
    return tubes


@dataclass(frozen=True)
class SinghLinker:
    """The per-class online linker of Singh et al. (2017). Defaults are the published constants."""

    min_score: float = 0.01
    nms_iou: float = 0.45
    max_boxes: int = 10
    link_iou: float = 0.1
    max_misses: int = 3
    switch_penalty: float = 5.0
    background_score: float = 0.5
    """The score at which action and background are equally likely."""
    min_length: int = 10
    top_score_count: int = 40

    def link_detections(self, detections):
        frames = [
            (boxes.tolist(), scores.T.tolist()) for boxes, scores in split_by_frame(detections)
        ]
        return [
            tube
            for label in np.flatnonzero(detections.scores.max(0) > self.min_score).tolist()
            for path in self._build_paths(frames, label)
            for tube in self._trim_path(path, label)
        ]

    def _build_paths(self, frames, label):
        paths, live_paths = [], []
        for frame, (boxes, scores) in enumerate(frames):
            candidates = []
            for score, box in sorted(zip(scores[label], boxes, strict=True), reverse=True):
                if score <= self.min_score or len(candidates) == self.max_boxes:
                    break
                if all(_compute_iou(box, other_box) <= self.nms_iou for _, other_box in candidates):
                    candidates.append((score, box))
            live_paths = [path for path in live_paths if frame - path.frames[-1] <= self.max_misses]
            for path in sorted(live_paths, key=lambda path: -path.mean_top_score):
                for score, box in candidates:
                    if _compute_iou(box, path.boxes[-1]) >= self.link_iou:
                        candidates.remove((score, box))
                        path.add_box(frame, score, box)
                        break
            for score, box in candidates:
                paths.append(_Path())
                paths[-1].add_box(frame, score, box)
                live_paths.append(paths[-1])
        return paths

    def _trim_path(self, path, label):
        start_frame, stop_frame = path.frames[0], path.frames[-1] + 1
        if stop_frame - start_frame < self.min_length:
            return
        scores = np.interp(np.arange(start_frame, stop_frame), path.frames, path.scores)
        boxes = _interpolate_boxes(path.frames, path.boxes, start_frame, stop_frame)
        states = _run_viterbi((2 * (scores - self.background_score)).tolist(), self.switch_penalty)
        for start, stop in np.flatnonzero(np.diff([0, *states, 0])).reshape(-1, 2).tolist():
            if stop - start >= self.min_length:
                rows = slice(start, stop)
                score = float(np.sort(scores[rows])[-self.top_score_count :].mean())
                yield ojla.Tube(label, score, start_frame + start, boxes[rows], scores[rows])


@dataclass
class _Path:
    frames: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    boxes: list = field(default_factory=list)
    top_scores: list = field(default_factory=list)

    @property
    def mean_top_score(self):
        return sum(self.top_scores) / len(self.top_scores)

    def add_box(self, frame, score, box):
        self.frames.append(frame)
        self.scores.append(score)
        self.boxes.append(box)
        self.top_scores = sorted([*self.top_scores, score])[-4:]


def _compute_iou(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    intersection = max(width, 0) * max(height, 0)
    area_sum = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1])
    return intersection and intersection / (area_sum - intersection)


def _run_viterbi(gains, penalty):
    """Return the 0/1 states that maximize the ``gains`` of state 1 minus ``penalty`` per switch."""
    margins, margin = [], 0.0
    for gain in gains:
        margin = min(max(margin, -penalty), penalty) + gain
        margins.append(margin)
    states = [int(margin > 0)]
    for margin in reversed(margins[:-1]):
        states.append(int(margin > 0) if abs(margin) > penalty else states[-1])
    return states[::-1]


TUNED_SINGH = SinghLinker(
    nms_iou=0.2, link_iou=0.2, max_misses=25, background_score=0.01, top_score_count=20
)
"""The result of the search in link_tuning.py."""
