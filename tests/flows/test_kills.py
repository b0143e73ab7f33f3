"""SIGKILLs at seeded random times. TUBEFLOW_TEST_KILLS=50 is the long form."""

import os
import random
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial

import pandas as pd

from tubeflow import flows

KILL_COUNT = int(os.environ.get("TUBEFLOW_TEST_KILLS", "3"))


def test_sigkill_leaves_no_duplicate_or_partial_video(
    prefect_environment,
    external_cluster,
    store_directory,
    clip_paths,
    short_clip_settings,
    read_result_tables,
    clear_store,
    start_process,
    wait_until,
):
    clip_directory = clip_paths[0].parent
    flows.detect(
        clip_directory,
        store_directory,
        model="jhmdb",
        settings=short_clip_settings,
        scheduler=external_cluster.address,
    )
    reference_tables = read_result_tables(store_directory)
    assert reference_tables["tubes"].video.nunique() == len(clip_paths)
    duration_s = flows.detect(
        clip_directory,
        clear_store(store_directory),
        "jhmdb",
        short_clip_settings,
        scheduler=external_cluster.address,
    ).wall_s

    def verify_tables():
        """Assert that each stored video is complete, and return the number that are done."""
        videos = pd.read_parquet(store_directory / "videos")
        assert videos.video.is_unique
        done_videos = set(videos.video[videos.status == "done"])
        for name, rows in read_result_tables(store_directory).items():
            expected = reference_tables[name][
                reference_tables[name].video.isin(done_videos | set(rows.video))
            ]
            assert rows.to_numpy().tolist() == expected.to_numpy().tolist()
        return len(done_videos)

    options = ["--model=jhmdb", *(f"--set={setting}" for setting in short_clip_settings)]
    command = (
        "tubeflow",
        "detect",
        clip_directory,
        "--store",
        store_directory,
        "--scheduler",
        external_cluster.address,
    )
    random_generator, kills, done_count = random.Random(7), [], len(clip_paths)
    while len(kills) < KILL_COUNT:
        if done_count == len(clip_paths):
            clear_store(store_directory)
            done_count = 0
        start_time_ns = time.time_ns()
        with start_process(
            *command,
            *options,
            env=prefect_environment,
            stdout=subprocess.DEVNULL,
        ) as process:
            wait_until(partial(is_modified_after, store_directory / "store.json", start_time_ns))
            while process.poll() is None and len(kills) < KILL_COUNT:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(
                        random_generator.uniform(0, duration_s * (1 - done_count / len(clip_paths)))
                    )
                    break
                if len(kills) % 3 == 1:
                    pids = wait_until(lambda: get_worker_pids(external_cluster))
                    os.kill(random_generator.choice(pids), signal.SIGKILL)
                    kills.append(("worker", verify_tables()))
                else:
                    process.kill()
                    process.wait()
                    kills.append(("driver", verify_tables()))
        done_count = verify_tables()
    print("Killed process, and finished videos at that time:", kills)

    flows.detect(
        clip_directory,
        store_directory,
        model="jhmdb",
        settings=short_clip_settings,
        scheduler=external_cluster.address,
    )
    assert verify_tables() == len(clip_paths)


def get_worker_pids(cluster):
    pids_by_worker = cluster.client.run(os.getpid, on_error="ignore")
    return sorted(pids_by_worker.values())


def is_modified_after(path, time_ns):
    return path.exists() and path.stat().st_mtime_ns > time_ns
