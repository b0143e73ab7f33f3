"""Compare a local run with one from S3 to S3, and time a run that finds nothing to do.

python benchmarks/object_storage.py videos/ s3://BUCKET/scratch [--model DIR] [--objects 10000]

The AWS_* variables select the server. Everything is written below a new prefix, which is deleted.
Each of the two workers has its own cache directory.
"""

import argparse
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
from distributed import Client, LocalCluster

from tubeflow import flows
from tubeflow.flows.runtime.prefect_server import connect_prefect_api
from tubeflow.storage.atomic_write import copy_file_atomically
from tubeflow.storage.filesystem import Location, Url
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import SCHEMAS, VideoResult
from tubeflow.storage.store.video_discovery import find_videos
from tubeflow.tasks.summary import Summary


def read_cpu_seconds() -> float:
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def time_run(name: str, run: Callable[[], Summary]) -> tuple[float, float]:
    """Print and return the wall seconds, and the CPU seconds without the S3 server's."""
    start_time, start_cpu_s = time.perf_counter(), read_cpu_seconds()
    summary = run()
    wall_s, cpu_s = time.perf_counter() - start_time, read_cpu_seconds() - start_cpu_s
    counts = f"{summary.computed:,} computed, {summary.unchanged:,} up to date"
    print(f"{name}: {counts} in {wall_s:.1f} s, {cpu_s:.1f} s of CPU", flush=True)
    return wall_s, cpu_s


def read_table_text(root: Location, table_name: str) -> str:
    """Return a table without the columns that depend on the location or the order of commits."""
    rows = pd.read_parquet(str(root / table_name)).sort_values("video", kind="stable")
    columns = [name for name in rows if name not in ("path", "stamp") and "_file" not in name]
    return rows[columns].to_json(orient="records", double_precision=15)


def set_cache_directory(path: str) -> None:
    os.environ["XDG_CACHE_HOME"] = path


def fill_store(prefix: Url, root: Url, object_count: int) -> None:
    """Upload placeholder objects, and record each as a finished copy of a stored video."""
    contents = {f"{index // 1000}/{index}.mp4": b"%d" % index for index in range(object_count)}
    prefix.send_request(lambda fs, key: fs.pipe({f"{key}/{k}": v for k, v in contents.items()}))
    with Store.open_for_writing(root) as store:
        record = next(iter(store.records.values()))
        store.commit_results(
            VideoResult(replace(record, video=s.video, path=str(s.path), stamp=s.path.stamp))
            for s in find_videos([prefix])
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("prefix", type=Url)
    parser.add_argument("--model")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--objects", type=int, default=10_000)
    arguments = parser.parse_args()
    prefix, sources = arguments.prefix / uuid.uuid4().hex, find_videos([arguments.videos])
    os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
    with (
        tempfile.TemporaryDirectory() as directory,
        connect_prefect_api(),
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0",
            memory_limit=0, silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):  # fmt: skip
        set_cache_directory(f"{directory}/driver")
        for index, address in enumerate(client.nthreads()):
            client.run(set_cache_directory, f"{directory}/worker{index}", workers=[address])
        detect = partial(
            flows.detect, model=arguments.model, settings=arguments.set, keep_cues=False,
            scheduler=cluster.scheduler_address,
        )  # fmt: skip
        local_root, remote_root = Path(directory, "store"), prefix / "store"
        try:
            for source in sources:
                copy_file_atomically(source.path, prefix / "videos" / source.video)
            warm_up_paths = [source.path for source in sources[:4]]
            detect(warm_up_paths, Path(directory, "warm-up"))
            local = time_run("Local", partial(detect, arguments.videos, local_root))
            remote = time_run("S3", partial(detect, prefix / "videos", remote_root))
            for name in SCHEMAS:
                assert read_table_text(local_root, name) == read_table_text(remote_root, name), name
            row_counts = {name: len(Store(local_root).read_table(name)) for name in SCHEMAS}
            print(f"The tables are equal: {row_counts}")
            print(f"Throughput: {local[0] / remote[0]:.2f}; by CPU time {local[1] / remote[1]:.2f}")
            fill_store(prefix / "archive", remote_root, arguments.objects)
            for name in ("Nothing to do, with a new report", "Nothing to do"):
                time_run(name, partial(detect, prefix / "archive", remote_root))
        finally:
            prefix.send_request(lambda fs, key: fs.rm(key, recursive=True))


if __name__ == "__main__":
    main()
