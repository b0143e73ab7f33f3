"""Time the store at the size of a large archive, with synthetic rows.

python benchmarks/store.py            # 100,000 videos and 100 million boxes; needs 3 GB of disk
python benchmarks/store.py --embeddings 1000000
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from ojla import Tube
from tubeflow.storage.datasets.ucf101 import UCF101_LABELS
from tubeflow.storage.store import Store
from tubeflow.storage.store.cue_files import CueWriter, get_cue_path
from tubeflow.storage.store.schemas import Detections, VideoRecord, VideoResult
from tubeflow.storage.store.track_tables import Embeddings
from tubeflow.storage.store.video_discovery import find_videos, identify_video, is_file_unchanged
from tubeflow.storage.video import Source, read_frames

TUBE_COUNT, FRAME_COUNT, DETECTION_COUNT = 5, 200, 20
COMMIT_BATCH_SIZE, DISTINCT_RESULT_COUNT = 2000, 5000


def measure_min_duration(run_count: int, function: Callable[[], object]) -> float:
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def create_synthetic_result(video_directory: Path, index: int) -> VideoResult:
    """Write a small placeholder file, and return synthetic results for it."""
    video = f"camera-{index // 1000:03}/clip-{index:06}.mp4"
    (video_directory / video).parent.mkdir(parents=True, exist_ok=True)
    (video_directory / video).write_text(video)
    record = replace(
        identify_video(Source(video, video_directory / video)), frames=FRAME_COUNT, fps=25,
        width=320, height=240, model="synthetic", labels=UCF101_LABELS,
    )  # fmt: skip
    return VideoResult(record, *generate_results(index % DISTINCT_RESULT_COUNT))


@cache
def generate_results(seed: int) -> tuple[Detections, list[Tube]]:
    random = np.random.default_rng(seed)
    values = random.random((TUBE_COUNT, FRAME_COUNT, 5), np.float32)
    values[..., 2:4] += values[..., :2]
    labels = random.integers(len(UCF101_LABELS), size=TUBE_COUNT).tolist()
    tubes = [
        Tube(label, random.random(), 0, 120 * rows[:, :4], rows[:, 4])
        for label, rows in zip(labels, values, strict=True)
    ]
    scores = random.random((DETECTION_COUNT, len(UCF101_LABELS)), np.float32)
    detections = Detections(np.arange(DETECTION_COUNT), tubes[0].boxes[:DETECTION_COUNT], scores)
    return detections, tubes


def measure_operations(directory: Path, video_count: int) -> dict[str, float]:
    """Return the seconds that each operation takes on a store of `video_count` videos."""
    root, video_directory, single_file = (
        directory / "store",
        directory / "archive",
        directory / "tubes.parquet",
    )
    pq.write_table(Store(root).read_table("tubes"), single_file)
    video = create_synthetic_result(directory / "elsewhere", video_count // 2).record.video
    record = Store(root).records[video]

    def check_for_changes() -> None:
        with Store.open_for_writing(root) as store:
            sources = find_videos([video_directory], store.records)
            assert all(is_file_unchanged(source, store.records[source.video]) for source in sources)

    def read_video_boxes(path: Path) -> None:
        assert (
            len(pd.read_parquet(path, filters=[("video", "==", video)])) == TUBE_COUNT * FRAME_COUNT
        )

    durations = {
        "pandas reads `tubes`": measure_min_duration(5, lambda: pd.read_parquet(root / "tubes")),
        "pandas reads the same rows from one file": measure_min_duration(
            5, lambda: pd.read_parquet(single_file)
        ),
        "One video's `boxes`, filtering the table": measure_min_duration(
            3, lambda: read_video_boxes(root / "boxes")
        ),
        "One video's `boxes`, from its `boxes_file`": measure_min_duration(
            3, lambda: read_video_boxes(root / "boxes" / str(record.boxes_file))
        ),
        "Open the store, list the archive, find no change": measure_min_duration(
            1, check_for_changes
        ),
    }
    with Store.open_for_writing(root) as store:
        recomputed = create_synthetic_result(video_directory, video_count // 2)
        store.commit_results([recomputed])
        durations["Commit a recomputed video"] = measure_min_duration(
            3, lambda: store.commit_results([recomputed])
        )
        new_results = [
            create_synthetic_result(directory / "elsewhere", 900_000 + index) for index in range(3)
        ]
        names = [result.record.video for result in new_results]
        durations["Commit a new video"] = measure_min_duration(
            3, lambda: store.commit_results([new_results.pop()])
        )
        store.remove_videos(names)
    return durations


def measure_embedding_scan(root: Path, row_count: int, size: int = 900) -> tuple[float, float]:
    """Return the wall and CPU seconds of `Store.scan_embeddings` on `row_count` rows."""
    vectors = np.random.default_rng(0).random((10_000, size), np.float32).astype(np.float16)
    frames = np.arange(len(vectors), dtype=np.int32)
    embeddings = Embeddings(frames, frames, frames + 1, frames / 25, frames / 25, vectors)
    with Store.open_for_writing(root) as store:
        for index in range(row_count // len(vectors)):
            store.commit_results([VideoResult(VideoRecord(f"{index}"), embeddings=embeddings)])
    start_times = time.perf_counter(), time.process_time()
    store = Store(root)
    assert sum(len(rows) for _, rows in store.scan_embeddings(store.records.values())) == row_count
    return time.perf_counter() - start_times[0], time.process_time() - start_times[1]


def write_video(path: Path, minutes: int) -> None:
    """Write one second of video repeatedly, encoding it only once."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", 25, width=160, height=120)
        packets = []
        for index in range(25):
            pixels = np.full((120, 160, 3), 10 * index, np.uint8)
            packets += stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24"))
        contents = [(bytes(packet), packet.is_keyframe) for packet in [*packets, *stream.encode()]]
        for index in range(minutes * 60 * 25):
            packet = av.Packet(contents[index % 25][0])
            packet.stream, packet.time_base = stream, packets[0].time_base
            packet.pts = packet.dts = index
            packet.is_keyframe = contents[index % 25][1]
            container.mux(packet)


def measure_peak_megabytes(path: Path) -> float:
    """Decode a video, write a cue row for every frame, and return the process's peak RSS."""
    with CueWriter(get_cue_path(path.parent, path.stem, "flow", "key")) as writer:
        for frame in read_frames(path):
            writer.append(frame.to_rgb((80, 60))[None, ..., :2], [frame.index])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--directory", type=Path, help="where to build the store")
    parser.add_argument("--embeddings", type=int, metavar="ROWS", help="time only this scan")
    arguments = parser.parse_args()
    if arguments.embeddings:
        with tempfile.TemporaryDirectory(dir=arguments.directory) as name:
            wall_s, cpu_s = measure_embedding_scan(Path(name), arguments.embeddings)
        print(f"Scanning {arguments.embeddings:,} embeddings: {wall_s:.2f} s, {cpu_s:.2f} s of CPU")
        return
    with tempfile.TemporaryDirectory(dir=arguments.directory) as name:
        directory, committed_count, columns = Path(name), 0, {}
        for minutes in (3, 30):  # first, because a child inherits its parent's peak RSS
            write_video(path := directory / f"{minutes}.mp4", minutes)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak = pool.apply(measure_peak_megabytes, [path])
            print(f"Peak memory to decode {minutes} minutes and write a cue: {peak:.0f} MB")
        for video_count in sorted(arguments.videos):
            with Store.open_for_writing(directory / "store") as store:
                for start in range(committed_count, video_count, COMMIT_BATCH_SIZE):
                    indices = range(start, min(start + COMMIT_BATCH_SIZE, video_count))
                    store.commit_results(
                        create_synthetic_result(directory / "archive", index) for index in indices
                    )
            committed_count = video_count
            columns[f"{video_count:,} videos, {video_count * TUBE_COUNT * FRAME_COUNT:,} boxes"] = (
                measure_operations(directory, video_count)
            )
    print(f"\n| | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for operation, seconds in pd.DataFrame(columns).iterrows():
        print(f"| {operation} | {' | '.join(f'{1000 * value:,.0f} ms' for value in seconds)} |")


if __name__ == "__main__":
    main()
