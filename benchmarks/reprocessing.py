"""Measure commands on a large archive, and on a long video.

python benchmarks/reprocessing.py                   # synthetic stores of 10,000 and 100,000 videos
python benchmarks/reprocessing.py --minutes 3 30    # peak memory of `detect` on a real video
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import av
import psutil
from store import COMMIT_BATCH_SIZE, create_synthetic_result

from tubeflow.demo import get_demo_video_path
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoResult
from tubeflow.tasks.config.run_config import RunConfig

COMMAND = (sys.executable, "-m", "tubeflow")


def time_command(title: str, *arguments: object) -> None:
    """Print a command's wall time and its video counts."""
    start_time = time.perf_counter()
    output = subprocess.check_output([*COMMAND, *map(str, arguments)], text=True)
    counts = next(line for line in output.splitlines() if line.startswith(("Videos", "done")))
    print(f"{title}: {time.perf_counter() - start_time:.1f} s. {counts}")


def measure_peak_memory(*arguments: object) -> list[int]:
    """Return the peak resident memory of each of a command's processes in MB, descending."""
    peaks = {}
    with psutil.Popen([*COMMAND, *map(str, arguments)]) as command:
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess, OSError):
                for process in (command, *command.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    if peak := re.search(r"VmHWM:\s*(\d+)", status):
                        peaks[process.pid] = int(peak[1]) >> 10
            time.sleep(0.05)
    assert command.returncode == 0
    return sorted(peaks.values(), reverse=True)


def write_looped_video(path: Path, seconds: float) -> None:
    """Write the demo video at 320 x 240, looped to a duration of `seconds`."""
    with av.open(str(get_demo_video_path())) as source:
        frames = [
            f.to_ndarray(width=320, height=240, format="rgb24") for f in source.decode(video=0)
        ]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=25, width=320, height=240, bit_rate=1_000_000)
        for index in range(round(seconds * 25)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frames[index % len(frames)])))
        container.mux(stream.encode())


def measure_large_archive(directory: Path, video_count: int) -> None:
    """The synthetic videos are text files, so a run that decoded one would fail."""
    store_directory, video_directory = directory / "store", directory / "archive"
    run_config = RunConfig.load_for_model(None, [])

    def build_current_result(index: int) -> VideoResult:
        result = create_synthetic_result(video_directory, index)
        keys = {
            "detections_key": run_config.compute_detections_key(result.record),
            "tubes_key": run_config.tubes_key,
        }
        return replace(result, record=replace(result.record, **keys))

    with Store.open_for_writing(store_directory) as store:
        for start in range(0, video_count, COMMIT_BATCH_SIZE):
            indices = range(start, min(start + COMMIT_BATCH_SIZE, video_count))
            store.commit_results(map(build_current_result, indices))
    detect = ("detect", video_directory, "--store", store_directory)
    time_command(f"{video_count:,} videos, up to date, writing the report", *detect)
    time_command(f"{video_count:,} videos, up to date", *detect)
    write_looped_video(video_directory / "new.mp4", 0.64)
    time_command(f"{video_count:,} videos, and a new one of 16 frames", *detect)
    time_command(f"{video_count:,} videos, status", "status", "--store", store_directory)
    time_command(f"{video_count:,} videos, new linker settings", *detect, "--set", "link.potts=1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--minutes", type=float, nargs="+", default=[])
    args = parser.parse_args()
    for minutes in args.minutes:
        with tempfile.TemporaryDirectory() as directory:
            write_looped_video(video := Path(directory, "long.mp4"), 60 * minutes)
            peaks = measure_peak_memory("detect", video, f"--store={directory}/store")
            print(f"{minutes:g} minutes: {sum(peaks)} MB, the sum of {peaks}")
    for video_count in () if args.minutes else args.videos:
        with tempfile.TemporaryDirectory() as directory:
            measure_large_archive(Path(directory), video_count)


if __name__ == "__main__":
    main()
