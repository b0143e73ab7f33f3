"""Measure the peak memory and CPU time of `evaluate --tubes` and `link` on synthetic files.

python benchmarks/import_memory.py [--scale 10] [evaluate] [link]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from multiprocessing import Process
from pathlib import Path

PERSON_COUNT, LABEL_COUNT, FRAME_COUNT = 45, 1200, 10_000
LINKED_PERSON_COUNT = 10


def write_boxes(path, frame_count, person_count, label_count, seed):
    """Write people who cross a 1080p frame. With many labels, each changes label every 2 s."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    frames, people = np.divmod(np.arange(frame_count * person_count), person_count)
    phases = rng.uniform(0, 7, (person_count, 2))[people] + frames[:, None] / (900, 1300)
    top_left = (1 + np.sin(phases)) * (920, 440)
    rng = np.random.default_rng(seed)
    boxes = np.hstack([top_left, np.add(top_left, (80, 200))]) + rng.normal(0, 2, (len(frames), 4))
    labels = (people + (label_count > person_count) * person_count * (frames // 50)) % label_count
    columns = {
        "video": pa.repeat("clip", len(frames)), "tube_id": people, "label": labels,
        "frame": frames, **dict(zip(("x1", "y1", "x2", "y2"), boxes.round(1).T, strict=True)),
        "score": rng.uniform(0.6, 1, len(frames)).round(3),
    }  # fmt: skip
    pyarrow.csv.write_csv(pa.table(columns), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=["evaluate", "link"])
    parser.add_argument("--scale", type=int, default=1, help="multiplies the number of frames")
    arguments = parser.parse_args()
    frame_count = FRAME_COUNT * arguments.scale
    for name in arguments.commands:
        if name == "evaluate":
            files = {"truth.csv": (PERSON_COUNT, 3, 1), "tubes.csv": (PERSON_COUNT, 3, 2)}
            command = "evaluate truth.csv --data . --tubes tubes.csv"
        else:
            files, command = {"boxes.csv": (LINKED_PERSON_COUNT, LABEL_COUNT, 1)}, "link boxes.csv"
        with tempfile.TemporaryDirectory() as directory:
            for file_name, sizes in files.items():
                # A child's peak memory starts at its parent's, so this process must stay small.
                writer = Process(
                    target=write_boxes, args=(Path(directory, file_name), frame_count, *sizes)
                )
                writer.start()
                writer.join()
            process = subprocess.Popen(
                [sys.executable, "-m", "tubeflow", *command.split()], cwd=directory
            )
            _, status, usage = os.wait4(process.pid, 0)
        print(
            f"{name}, {frame_count:,} frames: status {status}, {usage.ru_maxrss / 2**10:.0f} MiB, "
            f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU"
        )


if __name__ == "__main__":
    main()
