"""Compare the CPU time per frame of `tubeflow evaluate` with that of OpenCV's DualTVL1.

python benchmarks/realtime.py UCF101 DATASET --data ROOT --store NEW [evaluate's other options]

UCF101 is that data set's directory. OpenCV is timed on one frame pair from each of 16 videos,
half of them before the command and half after.
"""

import argparse
import os
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import mean

import cv2

import tvl1
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.store import Store
from tubeflow.storage.video import read_frames

PAIR_COUNT = 16


def measure_opencv_time(path: Path) -> float:
    pair = [tvl1.gray(frame.to_rgb()) for frame in islice(read_frames(path), 20, 22)]
    start_time = time.process_time()
    cv2.optflow.DualTVL1OpticalFlow_create().calc(*pair, None)
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("ucf101", type=Path)
    parser.add_argument("--store", type=Path, required=True)
    args, options = parser.parse_known_args()
    if args.store.exists():
        parser.error(
            f"--store {args.store} exists. Use a new directory, so that nothing is cached."
        )
    cv2.setNumThreads(1)
    video_paths = [
        e.source.path for e in load_dataset("ucf101", args.ucf101).test if e.is_available
    ]
    video_paths = video_paths[:: max(len(video_paths) // PAIR_COUNT, 1)][:PAIR_COUNT]

    opencv_times = list(map(measure_opencv_time, video_paths[::2]))
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "tubeflow", "evaluate", *options, "--store", args.store]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    wall_s = time.perf_counter() - start_time
    if status:
        sys.exit(f"tubeflow evaluate exited with status {os.waitstatus_to_exitcode(status)}.")
    opencv_times += map(measure_opencv_time, video_paths[1::2])

    frame_count = sum(record.frames for record in Store(args.store).records.values())
    cpu_s = (usage.ru_utime + usage.ru_stime) / frame_count
    print(f"{frame_count:,} frames in {wall_s:.0f} s: {frame_count / wall_s:.1f} per second")
    print(f"CPU time: {1000 * cpu_s:.1f} ms per frame, with start-up, scoring and the report")
    opencv_s = mean(opencv_times)
    print(f"OpenCV's flow: {1000 * opencv_s:.0f} ms per pair, {opencv_s / cpu_s:.1f}x that")
    print(f"Peak memory of the largest process: {usage.ru_maxrss >> 10} MB")


if __name__ == "__main__":
    main()
