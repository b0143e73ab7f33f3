"""Tune OJLA's `default` and Singh et al.'s linker by coordinate search, on training data.

python benchmarks/link_tuning.py JHMDB_ROOT TRAINING_DETECTIONS MOT17_DIRECTORY UCF101_ROOT
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from link_baselines import SinghLinker
from link_quality import MotSequence, compute_video_map, link_videos
from trackers.eval.identity import compute_identity_metrics

import ojla
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.foreign import read_detections
from tubeflow.storage.formats.video_names import match_videos

# J-HMDB's actions span whole clips, which favours no trimming. These grids exclude that extreme.
LABELLING_GRID = {
    "label_threshold": (0.03, 0.05, 0.1),
    "no_action_weight": (0.2, 0.3, 0.5, 1.0),
    "doubt_weight": (0.05, 0.1, 0.2),
    "doubt_scale": (0.03, 0.1, 0.3, 1.0),
    "window_s": (0.5, 0.8, 1.0),
    "potts": (0.25, 0.5, 1.0, 2.0),
    "start_score": (0.02, 0.05, 0.1, 0.2),
    "shortest_s": (0.1, 0.2, 0.3, 0.4),
    "evidence_s": (0, 0.5, 1.0, 1.5),
    "smoothing_s": (0, 0.04, 0.08, 0.12),
}
ASSOCIATION_GRID = {
    "gate_iou": (0.05, 0.1),
    "steady_iou": (0.3, 0.4, 0.5),
    "slack": (2, 3, 5, 8),
    "velocity_s": (0.15, 0.3, 0.6, 1.2),
    "label_weight": (0.1, 0.25, 0.5, 1.0),
    "miss_cost": (1.0, 1.5, 2.0, 3.0, 10.0),
    "precedence": (0, 0.5, 1.0),
    "temperature": (0.005, 0.02, 0.05, 0.2, 1.0),
    "m_best": (3, 10, 30),
    "start_iou": (0.2, 0.35, 0.5, 0.7),
    "patience_s": (0.2, 0.5, 1.0, 1.5),
}
SINGH_GRID = {
    "background_score": (0.002, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5),
    "switch_penalty": (1, 3, 5, 10),
    "min_score": (0.001, 0.01, 0.05, 0.1),
    "nms_iou": (0.2, 0.3, 0.45),
    "max_boxes": (1, 3, 10),
    "link_iou": (0.05, 0.1, 0.2, 0.3, 0.4),
    "max_misses": (3, 5, 12, 25, 50),
    "min_length": (3, 5, 8, 10),
    "top_score_count": (10, 20, 40),
}


def add_jitter(boxes, relative_std, rng):
    boxes = (
        boxes
        + np.tile(boxes[:, 2:] - boxes[:, :2], 2) * rng.normal(size=boxes.shape) * relative_std
    )
    return np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)


def add_detector_noise(detections, rng):
    """Simulate a noisy per-frame detector, so that the options also suit such input.

    Adds jitter, misses and low-scoring false positives. Scores are low, vary over time and are
    nonzero for one class per box.
    """
    rows = np.repeat(np.arange(len(detections.frames)), 4)
    is_false_positive = np.arange(len(rows)) % 4 > 0
    boxes = add_jitter(detections.boxes[rows], np.where(is_false_positive, 0.3, 0.05)[:, None], rng)
    scores = detections.scores[rows] * rng.lognormal(0, 0.3, detections.scores[rows].shape)
    scores *= np.where(
        is_false_positive, rng.beta(0.5, 5, len(rows)), rng.uniform(0.5, 1, len(rows))
    )[:, None]
    phase = rng.uniform(0, 2 * np.pi, scores.shape[1])  # The class ranking varies over time.
    scores *= np.exp(np.sin(detections.frames[rows, None] / 6 + phase)) * 10 ** rng.uniform(
        -1.3, -0.3
    )
    scores = np.minimum(scores * (scores == scores.max(1, keepdims=True)), 1)
    is_detected = rng.random(len(rows)) > 0.05
    return ojla.Boxes(detections.frames[rows][is_detected], boxes[is_detected], scores[is_detected])


def load_fast_actors(root, rng):
    """Return UCF101-24's training annotations, and detections derived with jitter and misses.

    People in J-HMDB and MOT17 move slowly; tuning on them alone gives gates that lose fast actors.
    """
    dataset = load_dataset("ucf101", root)
    ground_truth, videos = (
        {example.source.video: example.tubes for example in dataset.train[::6]},
        {},
    )
    for video, tubes in ground_truth.items():
        frames = np.concatenate([np.arange(tube.start_frame, tube.stop_frame) for tube in tubes])
        boxes = add_jitter(np.concatenate([tube.boxes for tube in tubes]), 0.05, rng)
        is_detected = rng.random(len(frames)) > 0.1
        scores = np.tile(0.8 * np.eye(len(dataset.labels))[tubes[0].label], (is_detected.sum(), 1))
        videos[video] = ojla.Boxes(frames[is_detected], boxes[is_detected], scores)
    return ground_truth, videos


def search_options(options, grid, objective):
    """Run two passes of coordinate search. A change must improve `objective` by more than 0.1."""
    objective = cache(objective)
    for name, values in [*grid.items()] * 2:
        trials = [replace(options, **{name: value}) for value in values]
        if objective(best_trial := max(trials, key=objective)) > objective(options) + 0.1:
            options = best_trial
        print(
            name, {getattr(trial, name): round(objective(trial), 1) for trial in trials}, flush=True
        )
    print(f"{objective(options):.1f}: {options}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("jhmdb", "detections", "mot", "ucf101"):
        parser.add_argument(name, type=Path)
    paths, rng = parser.parse_args(), np.random.default_rng(0)
    dataset = load_dataset("jhmdb", paths.jhmdb)
    examples = {example.source.video: example for example in dataset.train}
    clean_detections = match_videos(
        read_detections(paths.detections, dataset.labels).videos, examples
    )
    noisy_detections = {
        video: add_detector_noise(detections, rng)
        for video, detections in clean_detections.items()
        if len(detections)
    }
    ground_truth = {video: examples[video].tubes for video in clean_detections}
    sequence = MotSequence(paths.mot, range(300))
    fast_ground_truth, fast_detections = load_fast_actors(paths.ucf101, rng)

    def score_tubes(link):
        aps = [
            ojla.video_ap(ground_truth, predictions, threshold)
            for predictions in (link(clean_detections), link(noisy_detections))
            for threshold in (0.5, 0.75)
        ]
        return 100 * float(np.mean([list(ap.values()) for ap in aps]))

    def score_identities(options):
        pairs = [
            zip(*sequence.compute_overlaps(result), strict=True)
            for result in sequence.run_ojla(options)
        ]
        return 100 * float(np.mean([compute_identity_metrics(*pair)["IDF1"] for pair in pairs]))

    def score_ojla(options):
        auxiliary_score = (
            score_identities(options)
            + compute_video_map(fast_ground_truth, link_videos(fast_detections, options), 0.5) / 2
        )
        return score_tubes(lambda videos: link_videos(videos, options, fps=30)) + float(
            auxiliary_score
        )

    def score_singh(singh):
        return score_tubes(
            lambda videos: {name: singh.link_detections(rows) for name, rows in videos.items()}
        )

    search_options(ojla.Options(), ASSOCIATION_GRID | LABELLING_GRID, score_ojla)
    search_options(SinghLinker(), SINGH_GRID, score_singh)


if __name__ == "__main__":
    main()
