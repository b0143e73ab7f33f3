"""Time OJLA and ByteTrack on the same boxes, on one thread.

python benchmarks/link_speed.py MOT17_DIRECTORY    # contains MOT17-04/det/det.txt
"""

import argparse
import time
from pathlib import Path

import numpy as np
from link_baselines import convert_to_supervision, split_by_frame
from threadpoolctl import threadpool_limits
from trackers import ByteTrackTracker

import ojla
from tubeflow.storage.foreign import read_detections

CLASS_COUNT = 24
ROUND_COUNT = 5


def generate_scores(rng, confidence, label):
    """Return scores (N, C) with `confidence` for the class `label`, and noise for the others."""
    scores = rng.dirichlet(np.ones(CLASS_COUNT), len(label)) * (1 - confidence[:, None])
    scores[np.arange(len(label)), label] = confidence
    return scores.astype(np.float32)


def generate_detections(rng, frame_count, person_count, spacing):
    """Generate people on random walks, with box jitter and a new action every 100 frames."""
    centre = (
        rng.normal(0, 0.5, (frame_count, person_count, 2)).cumsum(0) if spacing else np.zeros(2)
    )
    centre = centre + np.arange(person_count)[:, None] * (spacing, 0)
    boxes = (
        np.tile(centre, 2)
        + np.array([0, 0, 40, 90])
        + rng.normal(0, 2, (frame_count, person_count, 4))
    )
    label = np.repeat(
        rng.integers(CLASS_COUNT, size=(frame_count // 100 + 1, person_count)), 100, 0
    )[:frame_count]
    scores = generate_scores(rng, rng.uniform(0.7, 1, label.size), label.ravel())
    return ojla.Boxes(
        np.repeat(np.arange(frame_count), person_count), boxes.reshape(-1, 4).astype("f4"), scores
    )


def load_mot_detections(rng, directory):
    """Load MOT17-04's boxes and confidences, with a class derived from each box's x1."""
    (detections,) = read_detections(directory / "MOT17-04").videos.values()
    label = (detections.boxes[:, 0] // 240).astype(int) % CLASS_COUNT
    return ojla.Boxes(
        detections.frames, detections.boxes, generate_scores(rng, detections.scores[:, 0], label)
    )


def measure_microseconds(detections, options="default"):
    """Return µs per frame of ByteTrack, `link` and `update`: the minimum of interleaved rounds."""
    frames = split_by_frame(detections)
    tracker_inputs = convert_to_supervision(frames)

    def run_bytetrack():
        tracker = ByteTrackTracker()
        for frame in tracker_inputs:
            tracker.update(frame)

    def run_linker():
        linker = ojla.Linker(options)
        for frame in frames:
            linker.update(*frame)
        linker.finish()

    def time_function(function):
        call_count, start = 0, time.process_time()
        while (elapsed := time.process_time() - start) < 0.1:
            function()
            call_count += 1
        return elapsed / call_count / len(frames) * 1e6

    functions = (run_bytetrack, lambda: ojla.link(*detections[:3], options=options), run_linker)
    return np.min(
        [[time_function(function) for function in functions] for _ in range(ROUND_COUNT)], 0
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mot", type=Path)
    rng = np.random.default_rng(0)
    overlapping_detections = generate_detections(rng, 100, 100, 0)
    scenes = {
        "3 boxes, 40 frames": (generate_detections(rng, 40, 3, 100), "default"),
        "3 boxes, 3,000 frames": (generate_detections(rng, 3000, 3, 100), "default"),
        "MOT17-04, 27 boxes": (load_mot_detections(rng, parser.parse_args().mot), "default"),
        "100 boxes at one position": (overlapping_detections, "default"),
        "The same, each starting a track": (overlapping_detections, ojla.Options(start_iou=None)),
    }
    print("| µs per frame | ByteTrack | `ojla.link` | `Linker.update` |\n| --- | --- | --- | --- |")
    for name, scene in scenes.items():
        baseline_time, *ojla_times = measure_microseconds(*scene)
        cells = " | ".join(
            f"{ojla_time:,.1f} ({baseline_time / ojla_time:.1f}x)" for ojla_time in ojla_times
        )
        print(f"| {name} | {baseline_time:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
