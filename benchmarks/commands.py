"""Time every command and public function on one UCF101 video, and on ten.

python benchmarks/commands.py UCF101_ROOT
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from link_baselines import split_by_frame

import ojla
import tubeflow
import tvl1
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.datasets.splits import Dataset
from tubeflow.storage.store import Store
from tubeflow.storage.video import read_frames
from tubeflow.tasks.inference.linking import link_detections

COMMANDS = (
    "--help",
    "demo",
    "detect videos",
    "detect videos --labels walking,diving --store text-labels",
    "reprocess",
    "reprocess --set link.labels=one",
    "status",
    "render",
    "render --flow --parts",
    "render --clips",
    "export tubes.csv",
    "export cvat",
    "link tubeflow-store/detections --store linked",
    "extract videos --store extracted",
    "extract videos --denseflow jpegs",
    "train ucf101 --data data --available-only --out model --set training.steps=20",
    "evaluate ucf101 --data data --available-only --model model --store evaluated",
    "evaluate ucf101 --data data --available-only --tubes evaluated",
    "ablate ucf101 --data data --available-only --table streams --set training.steps=20",
)


def copy_sample_videos(
    dataset: Dataset, data_directory: Path, video_count: int, directory: Path
) -> None:
    """Copy `video_count` videos of each split to `data`, and those of test to `videos`."""
    shutil.copytree(data_directory / "ucfTrainTestlist", directory / "data/ucfTrainTestlist")
    shutil.copy(data_directory / "finalAnnots.mat", directory / "data")
    for examples, subdirectories in ((dataset.train, ["data"]), (dataset.test, ["data", "videos"])):
        sources = [example.source for example in examples if example.is_available]
        for index in np.random.default_rng(0).permutation(len(sources))[:video_count]:
            for subdirectory in subdirectories:
                target = directory / subdirectory / "UCF-101" / f"{sources[index].video}.avi"
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(sources[index].path, target)


def serve_until_ready(directory: Path) -> None:
    command_line = [sys.executable, "-m", "tubeflow", "serve", "--port", "0"]
    with subprocess.Popen(
        command_line, cwd=directory, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline().startswith("Serving")
        process.terminate()
        process.communicate()


def link_online(frames: list[tuple]) -> None:
    linker = ojla.Linker()
    for frame in frames:
        linker.update(*frame)
    linker.finish()


def list_timed_calls(
    dataset: Dataset, directory: Path
) -> Iterator[tuple[str, Callable[[], object]]]:
    for command in COMMANDS:
        command_line = [sys.executable, "-m", "tubeflow", *command.split()]
        yield (
            f"tubeflow {command}",
            partial(
                subprocess.run, command_line, cwd=directory, check=True, stdout=subprocess.DEVNULL
            ),
        )
    yield "tubeflow serve", partial(serve_until_ready, directory)

    paths = sorted(directory.glob("videos/**/*.avi"))
    gray_videos = [
        np.stack([tvl1.gray(frame.to_rgb()) for frame in read_frames(path)]) for path in paths
    ]
    print(f"Videos: {len(paths)}, frames: {sum(map(len, gray_videos))}", file=sys.stderr)
    yield "tubeflow.detect_video", lambda: [tubeflow.detect_video(path) for path in paths]
    yield "tvl1.flow", lambda: [len(tvl1.flow(frames)) for frames in gray_videos]
    yield "tvl1.stream", lambda: [sum(1 for _ in tvl1.stream(frames)) for frames in gray_videos]

    store = Store(directory / "evaluated")
    detections = [store.read_detections(record) for record in store.records.values()]
    yield "ojla.link", lambda: [link_detections(d, 25, ojla.Options()) for d in detections]
    frame_inputs = [
        split_by_frame(store.read_detections(r), range(r.frames)) for r in store.records.values()
    ]
    yield "ojla.Linker.update", lambda: list(map(link_online, frame_inputs))
    predictions = store.read_tubes(store.records.values())
    ground_truth = {e.source.video: e.tubes for e in dataset.test if e.source.video in predictions}
    for metric in (ojla.evaluate, ojla.video_ap, ojla.frame_ap, ojla.causes):
        yield f"ojla.{metric.__name__}", partial(metric, ground_truth, predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data_directory = parser.parse_args().data
    dataset = load_dataset("ucf101", data_directory)
    # Exclude JIT compilation from the measurements.
    tubeflow.detect_video(next(e.source.path for e in dataset.train if e.is_available))

    times: dict[str, list[str]] = {}
    for video_count in (1, 10):
        with tempfile.TemporaryDirectory() as directory:
            copy_sample_videos(dataset, data_directory, video_count, Path(directory))
            for name, call in list_timed_calls(dataset, Path(directory)):
                start_time = time.perf_counter()
                call()
                times.setdefault(name, []).append(f"{time.perf_counter() - start_time:.3g} s")
                print(name, times[name][-1], file=sys.stderr)
    print("| Command or function | One video | Ten videos |\n| --- | --- | --- |")
    for name, (one_video_time, ten_video_time) in times.items():
        print(f"| `{name}` | {one_video_time} | {ten_video_time} |")


if __name__ == "__main__":
    main()
