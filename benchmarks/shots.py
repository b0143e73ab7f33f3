"""Precision and recall of shot detection, on clips joined with synthetic cuts and dissolves.

Usage: python benchmarks/shots.py VIDEO... [--fit]

Each video should be a single shot. The sorted videos are split into runs of eight, which alternate
between fitting and evaluation. Half of the joins are between videos of one directory.
"""

import argparse
import time
from collections import Counter, deque
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from tubeflow.storage.video import read_frames
from tubeflow.tasks.preprocessing import shot_detection
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame

SOURCE_FPS = 30
FRAME_STEPS = (1, 2, 3, 6)
DISSOLVE_FRAME_COUNTS = (8, 12, 15, 24, 30, 45, 60)
CLIPS_PER_SEQUENCE = 4


def load_clip(path):
    return np.stack([frame.to_rgb((80, 60)) for frame in islice(read_frames(path), 120)])


def distort_clip(clip, rng):
    """Add a flash, an exposure step, duplicated frames or nothing."""
    clip = clip.astype(np.float32)
    start, length = rng.integers(len(clip)), rng.integers(1, 8)
    match rng.integers(8):
        case 0:
            clip[start : start + length] += rng.uniform(80, 255)
        case 1:
            flash = clip[start : start + length + 2]
            flash += np.linspace(rng.uniform(80, 255), 0, len(flash))[:, None, None, None]
        case 2:
            clip[start:] *= rng.uniform(0.5, 1.6)
        case 3:
            repeat_count = rng.integers(2, 7)
            clip = clip[np.arange(len(clip)) // repeat_count * repeat_count]
    return clip.clip(0, 255)


def join_clips(clips, rng, frame_step):
    """Return the frames, and (start_s, stop_s) of each transition, which are equal for a cut."""
    paths = list(clips)
    path = paths[rng.integers(len(paths))]
    images, transitions = distort_clip(clips[path], rng), []
    for _ in range(CLIPS_PER_SEQUENCE - 1):
        others = [other for other in paths if other != path]
        siblings = [other for other in others if other.parent == path.parent]
        candidates = siblings if siblings and rng.random() < 0.5 else others
        previous_length, path = len(clips[path]), candidates[rng.integers(len(candidates))]
        clip = distort_clip(clips[path], rng)
        overlap = rng.choice(DISSOLVE_FRAME_COUNTS) * rng.integers(2)
        overlap = min(overlap, previous_length // 2 - 5, len(clip) // 2 - 5)
        start = len(images) - overlap
        weights = np.linspace(0, 1, overlap + 2, dtype=np.float32)[1:-1, None, None, None]
        clip[:overlap] = (1 - weights) * images[start:] + weights * clip[:overlap]
        transitions.append((start / SOURCE_FPS, len(images) / SOURCE_FPS))
        images = np.concatenate([images[:start], clip])
    frames = [
        SampledFrame(images[index].astype(np.uint8), [(index, index / SOURCE_FPS, 0.0)])
        for index in range(0, len(images), frame_step)
    ]
    return frames, transitions


def collect_examples(frames, transitions, cuts, dissolves):
    """Append (features, label) for each candidate whose label is unambiguous."""
    history = deque()
    blends = [(start, stop) for start, stop in transitions if start < stop]
    for frame in frames:
        shot_detection._append_thumbnail(history, frame)
        stop_s = history[-1].time_s
        for start_s, middle_s, features in shot_detection._compute_dissolve_features(
            list(history)[-80:]
        ):
            overlapping = [(a, b) for a, b in blends if a < stop_s and b > start_s]
            if not overlapping or any(
                abs(middle_s - (a + b) / 2) < 0.12 and 0.7 < (stop_s - start_s) / (b - a) < 1.6
                for a, b in overlapping
            ):
                dissolves.append((features, bool(overlapping)))
    thumbnails = list(history)
    for index in range(1, len(frames)):
        features = shot_detection._compute_cut_features(thumbnails, index)
        previous_s, time_s = thumbnails[index - 1].time_s, thumbnails[index].time_s
        overlapping = [(a, b) for a, b in transitions if a <= time_s and b > previous_s]
        if features is not None and all(a == b for a, b in overlapping):
            cuts.append((features, bool(overlapping)))


def fit_weights(examples):
    """Fit a logistic regression with an L2 penalty on all weights but the bias."""
    features, labels = map(np.array, zip(*examples, strict=True))

    def compute_loss(weights):
        margins = np.where(labels, 1, -1) * (features @ weights)
        return np.logaddexp(0, -margins).sum() + 0.1 * np.square(weights[:-1]).sum()

    return minimize(compute_loss, np.zeros(features.shape[1])).x.round(2)


def count_matches(frames, transitions, tolerance_s):
    """Count the transitions and the detected boundaries. A second boundary is a false positive."""
    start = time.process_time()
    shots = [frame.shot for frame in shot_detection.detect_shots(frames)]
    counts = Counter(cpu_s=time.process_time() - start, frames=len(frames))
    times_s = [
        frames[index + 1].source_timestamps[0][1] for index in np.flatnonzero(np.diff(shots))
    ]
    counts["boundaries"] = len(times_s)
    for start_s, stop_s in transitions:
        kind = "cuts" if start_s == stop_s else "dissolves"
        counts[kind] += 1
        counts[f"detected_{kind}"] += any(start_s <= t < stop_s + tolerance_s for t in times_s)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--fit", action="store_true", help="refit the weights and print them")
    parser.add_argument("--sequences", type=int, default=40, help="sequences per frame rate")
    arguments = parser.parse_args()
    splits = {}, {}
    for index, path in enumerate(sorted(arguments.videos)):
        if (index // 8 % 2 or arguments.fit) and len(clip := load_clip(path)) >= 40:
            splits[index // 8 % 2][path] = clip
    if arguments.fit:
        rng, cuts, dissolves = np.random.default_rng(0), [], []
        for frame_step in FRAME_STEPS * arguments.sequences:
            collect_examples(*join_clips(splits[0], rng, frame_step), cuts, dissolves)
        for name, examples in ("_CUT_WEIGHTS", cuts), ("_DISSOLVE_WEIGHTS", dissolves):
            setattr(shot_detection, name, fit_weights(examples))
            print(name, getattr(shot_detection, name).tolist())
    for frame_step in FRAME_STEPS:
        rng, counts = np.random.default_rng(1), Counter()
        for _ in range(arguments.sequences):
            sequence = join_clips(splits[1], rng, frame_step)
            counts.update(count_matches(*sequence, (frame_step - 0.5) / SOURCE_FPS))
        detected_count = counts["detected_cuts"] + counts["detected_dissolves"]
        print(
            f"{SOURCE_FPS // frame_step} fps: precision {detected_count}/{counts['boundaries']}, "
            f"cuts {counts['detected_cuts']}/{counts['cuts']}, "
            f"dissolves {counts['detected_dissolves']}/{counts['dissolves']}, "
            f"{1000 * counts['cpu_s'] / counts['frames']:.2f} ms of CPU a frame"
        )


if __name__ == "__main__":
    main()
