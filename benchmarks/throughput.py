"""Compare `tubeflow detect` with a process pool that runs the same stages, including start-up.

python benchmarks/throughput.py data/jhmdb [--clips 60]
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.video import Source
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.stages.context import StageContext, VideoJob, WorkerContext
from tubeflow.tasks.stages.detection import detect_tubes


def process_video(context: StageContext, source: Source) -> int:
    job = VideoJob(source, VideoRecord(source.video))
    output = detect_tubes(context, job, WorkerContext(thread_count=1, has_gpu=False))
    return output.result.record.frames


def run_process_pool(sources: list[Source], worker_count: int, store_directory: Path) -> int:
    """Return the frame count. Caches the cues, but writes no table and no report."""
    with (
        Store.open_for_writing(store_directory),
        multiprocessing.get_context("spawn").Pool(worker_count) as pool,
    ):
        context = StageContext(RunConfig.load_for_model(None, []), store_directory)
        return sum(pool.imap_unordered(partial(process_video, context), sources))


def run_detect_command(sources: list[Source], worker_count: int, store_directory: Path) -> int:
    paths = [str(source.path) for source in sources]
    options = [f"--store={store_directory}", f"--workers={worker_count}"]
    command = [sys.executable, "-m", "tubeflow", "detect", *paths, *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return sum(record.frames for record in Store(store_directory).records.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="J-HMDB's directory")
    parser.add_argument("--clips", type=int, help="use only this many of the 268 test clips")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    test_sources = [e.source for e in load_dataset("jhmdb", args.data).test if e.is_available]
    sources = test_sources[: args.clips]

    with tempfile.TemporaryDirectory() as directory:
        # Exclude downloads, JIT compilation and the creation of Prefect's database.
        run_detect_command(sources[:1], 1, Path(directory, "warm-up"))
        frame_rates = []
        for run, worker_count in (
            (run_process_pool, args.workers),
            (run_detect_command, args.workers),
            (run_detect_command, 1),
        ):
            name, start_time = f"{run.__name__}, {worker_count} at a time", time.perf_counter()
            frame_count = run(sources, worker_count, Path(directory, name))
            seconds = time.perf_counter() - start_time
            frame_rates.append(frame_count / seconds)
            print(f"{name}: {frame_count} frames in {seconds:.1f} s, {frame_rates[-1]:.1f} fps")
    pool_fps, flow_fps, one_worker_fps = frame_rates
    print(f"{len(sources)} clips: the flow has {flow_fps / pool_fps:.1%} of the pool's throughput")
    print(f"Speed-up with {args.workers} workers: {flow_fps / one_worker_fps:.2f}x")


if __name__ == "__main__":
    main()
