"""Measure the IoU of a paper model's Fast-Net with the actors' silhouettes in J-HMDB's test clips.

python benchmarks/silhouettes.py JHMDB MODEL [--split N]

It uses every eighth frame. J-HMDB annotates only the actor, so other people are false positives.
"""

import argparse
from itertools import islice
from pathlib import Path

import numpy as np

from tubeflow.networks.loading.model_loader import load_model
from tubeflow.networks.protocols import KeyFrameBatch
from tubeflow.storage.datasets.jhmdb import read_silhouettes
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.video import read_frames

FRAME_STRIDE = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jhmdb", type=Path)
    parser.add_argument("model")
    parser.add_argument("--split", type=int, default=1)
    args = parser.parse_args()

    fastnet = load_model(args.model).fastnet
    intersection = union = frame_count = 0
    for example in load_dataset("jhmdb", args.jhmdb, args.split).test:
        silhouettes = read_silhouettes(example)
        frames = islice(read_frames(example.source.path), 0, len(silhouettes), FRAME_STRIDE)
        images = [frame.to_rgb() for frame in frames]
        predicted = np.asarray(fastnet.segment_parts(KeyFrameBatch(images))) > 0
        ground_truth = silhouettes[::FRAME_STRIDE][: len(images)]
        intersection += (predicted & ground_truth).sum()
        union += (predicted | ground_truth).sum()
        frame_count += len(images)
    iou = intersection / union
    print(f"Silhouette IoU {iou:.1%} over the pixels of {frame_count:,} frames")


if __name__ == "__main__":
    main()
