"""Kills, damaged files, outages and concurrent access, on a local directory and on S3.

A stand-in run computes synthetic rows. TUBEFLOW_TEST_KILLS and TUBEFLOW_TEST_CORRUPTIONS raise
the repeat counts.
"""

import itertools
import json
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from ojla import Tube
from tubeflow.errors import StoreError
from tubeflow.storage.store import Store, parquet_files, s3_backend, transactions
from tubeflow.storage.store.cue_files import CueWriter, get_cue_path, open_cue
from tubeflow.storage.store.schemas import (
    DATA_TABLES,
    SCHEMAS,
    Detections,
    VideoRecord,
    VideoResult,
)
from tubeflow.storage.store.track_tables import Embeddings, Tracks

VIDEOS = [f"v{index}" for index in range(6)]


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(parquet_files, "MAX_FILE_BYTES", 1200)


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return (tmp_path if request.param == "local" else request.getfixturevalue("bucket")) / "store"


def compute_result(video, version, value=0):
    """Return 10 + `version` rows in every table but `tubes`, which has one."""
    frames = np.arange(10 + version, dtype=np.int32)
    boxes = np.random.default_rng([int(video[1:]), version]).random((len(frames), 4), "f4") + value
    zeros, times, scores = np.zeros_like(frames), frames / 25, boxes[:, 0]
    key = f"{video}-{version}"
    return VideoResult(
        VideoRecord(
            video, f"/{video}", frames=len(frames), fps=25, labels=("run",), fingerprint=video,
            tracks_key=key, detections_key=key, tubes_key=key,
        ),
        Detections(frames, boxes, boxes[:, :1]),
        [Tube(0, 0.5, 0, boxes, scores)],
        Tracks(zeros, frames, boxes, scores, times, times, zeros),
        Embeddings(zeros, frames, frames + 1, times, times, boxes.astype("f2")),
    )  # fmt: skip


def read_cue_value(store, video):
    """Return a number that depends on the video's cue, which is cached."""
    path = get_cue_path(store.cues_directory, video, "flow", "key")
    if (reader := open_cue(path)) is None:
        with CueWriter(path, scale=3) as writer:
            writer.append(np.random.default_rng(0).integers(256, size=(4, 16, 16), dtype="u1"))
        reader = open_cue(path)
    with reader:
        return reader[:].mean() * reader.attributes["scale"] + reader.frames.sum()


def run_stand_in(root, version=0, videos=VIDEOS, use_cues=False):
    """Commit the stale videos in batches of three, and return their names."""
    with Store.open_for_writing(root) as store:
        results = [
            compute_result(video, version, read_cue_value(store, video) if use_cues else 0)
            for video in videos
        ]
        results = [r for r in results if store.records.get(r.record.video) != r.record]
        for batch in itertools.batched(results, 3):
            store.commit_results(batch)
    return [result.record.video for result in results]


def read_tables(root):
    """Read the directories as pandas does."""
    return {name: pq.read_table(root / name) for name in SCHEMAS}


def assert_snapshot_is_consistent(store):
    records = list(store.records.values())
    tubes, tracks = store.read_tubes(records), store.read_tracks(records)
    for record in records:
        expected = compute_result(record.video, record.frames - 10)
        assert tubes[record.video] == expected.tubes
        np.testing.assert_array_equal(tracks[record.video].boxes, expected.tracks.boxes)


def count_public_rows(root):
    """Return {table: {video: row count}}, read without tubeflow."""
    return {
        name: pd.read_parquet(str(root / name), columns=["video"]).video.value_counts().to_dict()
        for name in SCHEMAS
    }


def assert_run_is_complete(root, version, videos):
    assert count_public_rows(root) == {
        name: dict.fromkeys(videos, 1 if name in ("tubes", "videos") else 10 + version)
        for name in SCHEMAS
    }
    store = Store(root)
    assert store.find_damage() == ([], [])
    assert_snapshot_is_consistent(store)


def run_until_killed(root, version, videos, step_count, total_steps):
    """Send SIGKILL to this process after `step_count` calls and returns in the commit protocol."""
    file_names = ("transactions.py", "backends.py", "s3_backend.py", "atomic_write.py")

    def count_step(frame, event, argument):
        if frame.f_code.co_filename.endswith(file_names):
            total_steps.value += 1
            if total_steps.value == step_count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count_step)
    run_stand_in(root, version, videos)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_kills_lose_and_duplicate_no_rows(root, monkeypatch):
    monkeypatch.setattr(s3_backend, "LEASE_TIMEOUT_S", 0)
    is_local = isinstance(root, os.PathLike)
    kill_count = int(os.environ.get("TUBEFLOW_TEST_KILLS", 12 if is_local else 2))
    context, random = multiprocessing.get_context("fork"), np.random.default_rng(0)

    def start_run(version, videos, step_count):
        steps = context.RawValue("i")
        arguments = root, version, videos, step_count, steps
        process = context.Process(target=run_until_killed, args=arguments, daemon=True)
        process.start()
        process.join(300)
        assert process.exitcode in (0, -signal.SIGKILL)
        return steps.value, process.exitcode

    run_stand_in(root, 0, VIDEOS[:3])
    max_steps, _ = start_run(1, VIDEOS, 0)
    committed_versions = dict.fromkeys(VIDEOS, 1)
    for version in itertools.count(2):
        # Each run recomputes two stored videos, and adds one.
        videos = [*map(str, random.choice(VIDEOS, 2, replace=False)), f"v{version + 10}"]
        _, exit_code = start_run(version, videos, random.integers(1, max_steps))
        kill_count -= bool(exit_code)
        store = Store(root)
        assert_snapshot_is_consistent(store)
        versions = {video: record.frames - 10 for video, record in store.records.items()}
        assert versions in (committed_versions, committed_versions | dict.fromkeys(videos, version))
        committed_versions = versions
        for name, counts in count_public_rows(root).items():
            for video, count in counts.items():  # A table can lag by one commit.
                assert count == 1 if name in ("tubes", "videos") else count <= 10 + versions[video]
        if not kill_count:
            break
        if len(versions) > 8:
            with Store.open_for_writing(root) as store:
                assert {v: r.frames - 10 for v, r in store.records.items()} == versions
                store.remove_videos(versions.keys() - VIDEOS)
            committed_versions = {video: versions[video] for video in VIDEOS}
    assert run_stand_in(root, version, committed_versions) == [
        video for video in committed_versions if committed_versions[video] != version
    ]
    assert_run_is_complete(root, version, committed_versions)
    assert not list(root.glob("*/.tmp-*"))


def damage_file(path, random):
    content, kind = path.read_bytes(), random.integers(4)
    start = random.integers(len(content))
    if kind == 0:
        path.unlink()
    elif kind == 1:
        path.write_bytes(content[:start])
    else:
        stop = min(start + 64, len(content))
        start, stop = (0, len(content)) if kind == 2 else (start, stop)
        times = path.stat().st_atime_ns, path.stat().st_mtime_ns
        path.write_bytes(content[:start] + bytes(stop - start) + content[stop:])
        os.utime(path, ns=times)


def test_next_run_restores_the_tables_after_one_file_is_damaged(tmp_path):
    run_stand_in(tmp_path, use_cues=True)
    expected, random = read_tables(tmp_path), np.random.default_rng(0)
    expected_value = read_cue_value(Store(tmp_path), "v0")
    patterns = [*(f"{name}/*" for name in SCHEMAS), "cues/*/*", "videos-backup/*", "manifest.json"]
    count = int(os.environ.get("TUBEFLOW_TEST_CORRUPTIONS", 27))
    for pattern in itertools.islice(itertools.cycle(patterns), count):
        path = random.choice(sorted(tmp_path.glob(pattern)))
        damage_file(path, random)
        _, damaged_records = Store(tmp_path).find_damage()
        assert run_stand_in(tmp_path, use_cues=True) == [r.video for r in damaged_records], path
        assert read_tables(tmp_path) == expected, path
        assert {read_cue_value(Store(tmp_path), video) for video in VIDEOS} == {expected_value}


def test_lost_rows_are_reported_until_they_are_recomputed(root):
    run_stand_in(root, videos=VIDEOS[:2])
    path = root / "tubes/part-000000.parquet"
    path.unlink() if isinstance(root, os.PathLike) else path.send_request(lambda f, k: f.rm_file(k))
    assert Store(root).find_damage()[0] == ["tubes/part-000000.parquet"]
    with pytest.raises(StoreError, match="missing or corrupt"):
        Store(root).read_table("tubes")
    assert run_stand_in(root, videos=["v0"]) == ["v0"]
    store = Store(root)
    assert [(r.video, r.lost_tables) for r in store.find_damage()[1]] == [("v1", "tubes")]
    assert len(store.read_detections(store.records["v1"])) == 10
    with pytest.raises(StoreError, match="v1: its rows in tubes were lost"):
        store.read_table("tubes")


def test_rows_without_records_are_kept_and_not_duplicated(tmp_path):
    run_stand_in(tmp_path)
    shutil.rmtree(tmp_path / "videos")
    shutil.rmtree(tmp_path / "videos-backup")
    with Store.open_for_writing(tmp_path) as store:
        assert {v: r.lost_tables for v, r in store.records.items()} == dict.fromkeys(
            VIDEOS, "videos"
        )
    assert len(pd.read_parquet(tmp_path / "tubes")) == len(VIDEOS)
    run_stand_in(tmp_path)
    assert_run_is_complete(tmp_path, 0, VIDEOS)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_uncommitted_copy_of_a_file_is_emptied(tmp_path, has_manifest):
    run_stand_in(tmp_path)
    shutil.copy(tmp_path / "boxes/part-000000.parquet", tmp_path / "boxes/part-000007.parquet")
    if not has_manifest:
        (tmp_path / "manifest.json").unlink()
    assert run_stand_in(tmp_path) == []
    assert_run_is_complete(tmp_path, 0, VIDEOS)


def test_corrupt_file_is_copied_before_it_is_replaced(tmp_path):
    run_stand_in(tmp_path)
    (tmp_path / "boxes/part-000000.parquet").write_bytes(b"edited")
    run_stand_in(tmp_path)
    assert [path.read_bytes() for path in (tmp_path / "damaged").iterdir()] == [b"edited"]


def test_files_are_hashed_once_after_the_store_is_copied(tmp_path, monkeypatch):
    run_stand_in(tmp_path / "original")
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert run_stand_in(tmp_path / "copy") == []
    monkeypatch.setattr(transactions, "compute_digest", lambda _: pytest.fail("hashed again"))
    assert run_stand_in(tmp_path / "copy") == []


def test_interrupted_commit_of_format_1_is_completed(tmp_path):
    run_stand_in(tmp_path / "old", 0, ["v0"])
    run_stand_in(tmp_path / "new", 1, ["v0"])
    (tmp_path / "old/manifest.json").unlink()
    shutil.rmtree(tmp_path / "old/videos-backup")
    paths = [f"{name}/part-000000.parquet" for name in (*DATA_TABLES, "videos")]
    for index, path in enumerate(paths):
        destination = path if index < 4 else path.replace("/", "/.tmp-")
        shutil.copy(tmp_path / "new" / path, tmp_path / "old" / destination)
    (tmp_path / "old/.journal").write_text(json.dumps(paths))
    assert_snapshot_is_consistent(Store(tmp_path / "old"))
    assert run_stand_in(tmp_path / "old", 1, ["v0"]) == []
    assert_run_is_complete(tmp_path / "old", 1, ["v0"])


def test_snapshot_is_unaffected_by_later_commits(root):
    run_stand_in(root, 0, ["v0"])
    store = Store(root, prefetch=SCHEMAS)
    run_stand_in(root, 1, ["v0", "v1"])
    assert [record.frames for record in store.records.values()] == [10]
    assert_snapshot_is_consistent(store)
    assert store.find_damage() == ([], [])


def test_snapshots_are_consistent_during_commits(tmp_path):
    run_stand_in(tmp_path)
    writer = threading.Thread(target=lambda: [run_stand_in(tmp_path, v) for v in range(1, 6)])
    writer.start()
    while writer.is_alive():
        store = Store(tmp_path)
        assert_snapshot_is_consistent(store)
        assert store.find_damage() == ([], [])
    assert_run_is_complete(tmp_path, 5, VIDEOS)


def test_s3_table_that_was_not_prefetched_is_read_unless_its_rows_changed(bucket):
    run_stand_in(bucket / "store", 0, ["v0", "v1"])
    store = Store(bucket / "store")
    run_stand_in(bucket / "store", 1, ["v1", "v2"])
    assert store.read_tubes([store.records["v0"]]) == {"v0": compute_result("v0", 0).tubes}
    with pytest.raises(StoreError, match="while it was read"):
        store.read_tubes([store.records["v1"]])


def test_s3_commit_survives_a_lost_response_to_every_write(s3_server, bucket):
    has_failed = {}

    def fail_first_attempt(method, path):
        has_failed[method, path] = method in ("PUT", "DELETE") and not has_failed.get(
            (method, path)
        )
        return has_failed[method, path] and "response"

    with Store.open_for_writing(bucket / "store") as store:
        s3_server.select_failure = fail_first_attempt
        store.commit_results([compute_result("v0", 0)])
    assert_run_is_complete(bucket / "store", 0, ["v0"])


@pytest.mark.parametrize(
    ("first_failed_path", "failure", "is_committed"),
    [
        ("manifest.json", "request", False),
        ("boxes/part-000000.parquet", "response", True),
    ],
)
def test_s3_outage_during_a_commit_leaves_it_whole_or_absent(
    s3_server, bucket, monkeypatch, first_failed_path, failure, is_committed
):
    monkeypatch.setattr(s3_backend, "LEASE_TIMEOUT_S", 0)
    root = bucket / "store"

    def start_outage(method, path):
        if method == "PUT" and path.endswith(first_failed_path):
            s3_server.select_failure = lambda *_: "request"
            return failure

    with pytest.raises(StoreError, match="Cannot access"), Store.open_for_writing(root) as store:
        store.commit_results([compute_result("v0", 0)])
        s3_server.select_failure = start_outage
        store.commit_results([compute_result("v0", 1), compute_result("v1", 1)])
    s3_server.select_failure = lambda *_: None
    assert_snapshot_is_consistent(Store(root))
    assert run_stand_in(root, 1, ["v0", "v1"]) == ([] if is_committed else ["v0", "v1"])
    assert_run_is_complete(root, 1, ["v0", "v1"])


def test_s3_refuses_a_second_writer(bucket, monkeypatch):
    monkeypatch.setattr(s3_backend, "LEASE_RENEWAL_INTERVAL_S", 0.1)
    with Store.open_for_writing(bucket / "store"), pytest.raises(StoreError, match="Another run"):
        run_stand_in(bucket / "store")


def test_s3_writer_whose_lease_expired_cannot_commit(bucket, monkeypatch):
    monkeypatch.setattr(s3_backend, "LEASE_TIMEOUT_S", 0)
    monkeypatch.setattr(s3_backend, "LEASE_RENEWAL_INTERVAL_S", 1000)
    with Store.open_for_writing(bucket / "store") as suspended_store:
        run_stand_in(bucket / "store", videos=["v0"])
        for _ in range(2):
            with pytest.raises(StoreError):
                suspended_store.commit_results([replace(compute_result("v1", 0), tubes=None)])
    assert_run_is_complete(bucket / "store", 0, ["v0"])


def test_s3_server_without_conditional_writes_is_refused(s3_server, bucket, monkeypatch):
    application = s3_server._application

    def ignore_conditions(environment, start_response):
        environment.pop("HTTP_IF_MATCH", None)
        return application(environment, start_response)

    monkeypatch.setattr(s3_server, "_application", ignore_conditions)
    with pytest.raises(StoreError, match="ignores conditional writes"):
        run_stand_in(bucket / "store")
