"""Compare OJLA with the best box per class, on a simulated grid detector such as YOWO.

python benchmarks/link_simulation.py JHMDB_ROOT

The detections are generated from the annotations of J-HMDB's training clips: many low-scoring,
single-label boxes around each actor.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from link_baselines import link_best_box_per_class
from link_quality import compute_video_map, link_videos
from scipy.signal import lfilter
from scipy.special import softmax

import ojla
from tubeflow.storage.datasets.registry import load_dataset

ANCHOR_COUNT = 14
MIN_SCORE = 0.005
BOX_ERROR = 0.125
CLASS_MARGIN = 3.7


def generate_drift(rng, shape, correlation):
    """Return unit-variance autoregressive noise along the first axis."""
    noise = rng.normal(size=shape)
    noise[1:] *= np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], noise, axis=0)


def simulate_detector(tube, class_count, rng, best_anchor_error):
    """Return (frames, boxes, labels, scores) with one row per box and label.

    Each anchor has a drifting offset from the true box, and a confidence that falls with that
    offset. Class logits drift over time, and differ between the clip's anchors.
    """
    shape = len(tube.boxes), ANCHOR_COUNT
    anchor_errors = (
        np.r_[best_anchor_error, 1.2, 1.6, rng.uniform(1.5, 4.5, ANCHOR_COUNT - 3)] * BOX_ERROR
    )
    offsets = 0.7 * rng.normal(size=(ANCHOR_COUNT, 4)) + 0.7 * generate_drift(
        rng, (*shape, 4), 0.97
    )
    offsets = offsets * anchor_errors[:, None] + 0.015 * rng.normal(size=(*shape, 4))
    offsets += 0.8 * BOX_ERROR * generate_drift(rng, (shape[0], 1, 4), 0.98)
    sizes = (tube.boxes[:, 2:] - tube.boxes[:, :2])[:, None]
    centres = (tube.boxes[:, 2:] + tube.boxes[:, :2])[:, None] / 2 + offsets[..., :2] * sizes * 0.7
    half_sizes = sizes * np.exp(1.4 * offsets[..., 2:]) / 2
    boxes = np.concatenate([centres - half_sizes, centres + half_sizes], -1)

    log_confidences = np.r_[-1.0, -1.9, -2.1, rng.uniform(-3.8, -2.3, ANCHOR_COUNT - 3)]
    log_confidences = log_confidences + 0.4 * rng.normal() + 0.55 * generate_drift(rng, shape, 0.95)
    logits = 1.3 * rng.normal(size=class_count) + 0.9 * rng.normal(size=(ANCHOR_COUNT, class_count))
    logits = logits + 0.9 * generate_drift(rng, (shape[0], 1, class_count), 0.95)
    logits += 0.5 * generate_drift(rng, (*shape, class_count), 0.8)
    margin_scales = np.r_[1.4, 1.2, 1.2, [0.8] * (ANCHOR_COUNT - 3)]
    logits[..., tube.label] += (CLASS_MARGIN + rng.normal()) * margin_scales
    probabilities = softmax(1.5 * logits, axis=-1)
    scores = np.minimum(np.exp(log_confidences), 1)[..., None] * probabilities
    is_reported = (probabilities == probabilities.max(-1, keepdims=True)) | (probabilities > 0.25)
    frames, anchors, labels = np.nonzero(is_reported & (scores > MIN_SCORE))
    return (
        frames + tube.start_frame,
        boxes[frames, anchors],
        labels,
        scores[frames, anchors, labels],
    )


def add_neighbour(tube, rng):
    """Return `tube` and a copy of it, shifted by 0.6 to 1.6 box widths."""
    shift = (tube.boxes[:, 2] - tube.boxes[:, 0]).mean() * rng.uniform(0.6, 1.6)
    return [tube, replace(tube, boxes=tube.boxes + np.array([shift, 0, shift, 0]))]


def compare_linkers(ground_truth, class_count, rng, best_anchor_error):
    """Return the table cells of the baseline and of OJLA."""
    baseline_tubes, fused_detections = {}, {}
    for video, tubes in ground_truth.items():
        rows = [simulate_detector(tube, class_count, rng, best_anchor_error) for tube in tubes]
        frames, boxes, labels, scores = map(np.concatenate, zip(*rows, strict=True))
        class_scores = np.eye(class_count)[labels] * scores[:, None]
        baseline_tubes[video] = link_best_box_per_class(ojla.Boxes(frames, boxes, class_scores))
        fused_detections[video] = ojla.fuse_classes(frames, boxes, labels, scores, class_count)
    return [
        " / ".join(
            f"{compute_video_map(ground_truth, predictions, threshold):.1f}"
            for threshold in (0.2, 0.5, 0.75)
        )
        for predictions in (baseline_tubes, link_videos(fused_detections, "default"))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jhmdb", type=Path)
    dataset, rng = load_dataset("jhmdb", parser.parse_args().jhmdb), np.random.default_rng(100)
    one_actor = {example.source.video: example.tubes for example in dataset.train}
    two_actors = {video: add_neighbour(tube, rng) for video, (tube,) in one_actor.items()}
    print("| mAP at 0.2 / 0.5 / 0.75 | Best box per class | OJLA |\n| --- | --- | --- |")
    for name, ground_truth, best_anchor_error in [
        ("One actor, one accurate anchor", one_actor, 0.4),
        ("One actor, no accurate anchor", one_actor, 1.0),
        ("Two adjacent actors", two_actors, 0.4),
    ]:
        cells = compare_linkers(ground_truth, len(dataset.labels), rng, best_anchor_error)
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
