import json
import os
import resource
import shutil
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ojla import Tube
from tubeflow.errors import DiskFullError, StoreError
from tubeflow.storage.store import Store, parquet_files
from tubeflow.storage.store.cue_files import (
    CueReader,
    CueWriter,
    evict_cues,
    find_newest_cue,
    get_cue_path,
    is_cue_cached,
)
from tubeflow.storage.store.schemas import (
    SCHEMAS,
    Detections,
    VideoRecord,
    VideoResult,
    decode_records,
    encode_records,
)
from tubeflow.storage.store.track_tables import Embeddings, Tracks


def create_result(video, seed=0, frame_count=20, tube_count=2):
    random = np.random.default_rng(seed)
    frames = np.arange(frame_count)
    detections = Detections(
        frames, random.random((frame_count, 4)), random.random((frame_count, 2)),
        random.random(frame_count), frames**2 / 100, (frames + 1) ** 2 / 100, frames // 8,
        frames % 2,
    )  # fmt: skip
    tubes = [
        Tube(i % 2, random.random(), i, detections.boxes[i:], detections.scores[i:, 0], i)
        for i in range(tube_count)
    ]
    record = VideoRecord(
        video, f"/{video}", frames=frame_count, fps=25, labels=("run", "007"),
        fingerprint=f"ab{seed}", detections_key=f"d{seed}", tubes_key=f"t{seed}",
    )  # fmt: skip
    return VideoResult(record, detections, tubes)


def create_tracked_result(video, seed=0, frame_count=20, embedding_size=6):
    result = create_result(video, seed, frame_count)
    rows = result.detections
    tracks = Tracks(
        np.sort(rows.actor_ids), rows.frames, rows.boxes, rows.no_action, rows.start_s,
        rows.stop_s, rows.shot,
    )  # fmt: skip
    vectors = np.random.default_rng(seed).random((frame_count, embedding_size)).astype(np.float16)
    embeddings = Embeddings(
        tracks.actor_ids, rows.frames, rows.frames + 1, rows.start_s, rows.stop_s, vectors
    )
    record = replace(result.record, tracks_key=f"k{seed}", model_digest="digest")
    return replace(result, record=record, tracks=tracks, embeddings=embeddings)


def assert_arrays_equal(actual, expected):
    for name, array in vars(expected).items():
        np.testing.assert_array_equal(getattr(actual, name), array, strict=True)


def read_all_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@contextmanager
def limit_file_size(max_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(parquet_files, "MAX_FILE_BYTES", 1500)


def test_new_store_has_typed_empty_tables(tmp_path):
    with Store.open_for_writing(tmp_path) as store:
        assert store.records == {}
    for name, schema in SCHEMAS.items():
        assert list(pd.read_parquet(tmp_path / name).columns) == schema.names


def test_results_round_trip(tmp_path):
    expected = create_result("007")
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results(
            [expected, VideoResult(VideoRecord("no people"), Detections.create_empty(0), [])]
        )
        store.update_settings(model="jhmdb")
    store = Store(tmp_path)
    record = store.records["007"]
    assert record == expected.record
    assert store.settings == {"model": "jhmdb"}
    assert store.read_tubes(store.records.values()) == {"007": expected.tubes, "no people": []}
    for name, array in vars(store.read_detections(record)).items():
        np.testing.assert_array_equal(array, getattr(expected.detections, name))
    assert store.read_detections(record).cut_frames == [8, 16]
    assert len(store.read_detections(store.records["no people"])) == 0
    tubes = pd.read_parquet(tmp_path / "tubes")
    assert tubes[["video", "label", "start_s", "stop_s"]].to_numpy().tolist() == [
        ["007", "run", 0.0, 4.0],
        ["007", "007", 0.01, 4.0],
    ]


def test_tracks_and_embeddings_round_trip(tmp_path):
    results = [create_tracked_result("a"), create_tracked_result("b", 1, embedding_size=9)]
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results([*results, create_result("untracked")])
    store = Store(tmp_path)
    tracks = store.read_tracks(store.records.values())
    embeddings = store.read_embeddings(store.records.values())
    for result in results:
        assert_arrays_equal(tracks[result.record.video], result.tracks)
        assert_arrays_equal(embeddings[result.record.video], result.embeddings)
    assert len(tracks["untracked"]) == len(embeddings["untracked"]) == 0
    first_vector = pd.read_parquet(tmp_path / "embeddings").embedding[0]
    np.testing.assert_array_equal(first_vector, results[0].embeddings.vectors[0], strict=True)


def test_scan_embeddings_yields_selected_videos_in_bounded_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_files, "EMBEDDING_ROW_GROUP_SIZE", 16)
    results = [create_tracked_result(f"v{i}", i, embedding_size=6 + i // 2) for i in range(5)]
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results(results)
    blocks = list(store.scan_embeddings(store.records[f"v{i}"] for i in (0, 1, 2, 4)))
    assert max(len(block) for _, block in blocks) == 16
    assert {name for names, _ in blocks for name in names} == {"v0", "v1", "v2", "v4"}
    for i in (0, 1, 2, 4):
        vectors = [row for names, block in blocks for row in block.vectors[names == f"v{i}"]]
        np.testing.assert_array_equal(vectors, results[i].embeddings.vectors)


def test_omitted_tracks_remain_only_while_tracks_key_is_unchanged(tmp_path):
    result = create_tracked_result("a")

    def count_rows():
        return [len(pd.read_parquet(tmp_path / name)) for name in ("tracks", "embeddings")]

    with Store.open_for_writing(tmp_path) as store:
        store.commit_results([result, create_tracked_result("b")])
        store.commit_results([replace(result, tracks=None, embeddings=None)])
        assert count_rows() == [40, 40]
        store.commit_results([create_result("a")])
        assert count_rows() == [20, 20]
        assert store.records["a"].tracks_file is store.records["a"].embeddings_file is None
        store.remove_videos(["b"])
        assert count_rows() == [0, 0]


def test_random_commits_and_removals_match_a_dictionary(tmp_path, small_files):
    random, expected = np.random.default_rng(0), {}
    for run in range(3):
        with Store.open_for_writing(tmp_path) as store:
            for step in range(8):
                videos = [f"v{i}" for i in random.choice(12, 4, replace=False)]
                if step % 4 == 3:
                    store.remove_videos([video for video in videos if expected.pop(video, None)])
                    continue
                seed = 100 * run + step
                batch = [
                    create_result(video, seed, tube_count=random.integers(3)) for video in videos
                ]
                store.commit_results(batch)
                expected |= {item.record.video: item for item in batch}
        store = Store(tmp_path)
        assert store.records == {video: item.record for video, item in expected.items()}
        assert store.read_tubes(store.records.values()) == {
            video: item.tubes for video, item in expected.items()
        }
        assert len(pd.read_parquet(tmp_path / "detections")) == 20 * len(expected)
        assert len(pd.read_parquet(tmp_path / "tubes")) == sum(
            len(item.tubes) for item in expected.values()
        )
    assert len(list((tmp_path / "boxes").iterdir())) > 2


def test_commit_does_not_rewrite_full_files(tmp_path, small_files):
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results(create_result(f"v{i}", frame_count=40) for i in range(6))
        before = {path: path.stat().st_ino for path in (tmp_path / "boxes").iterdir()}
        store.commit_results([create_result("new")])
    assert len(before) == 6
    assert before == {path: path.stat().st_ino for path in before}


def test_failed_attempt_preserves_previous_rows(tmp_path):
    successful_result = create_result("a")
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results([successful_result])
        store.commit_results(
            [VideoResult(successful_result.record.mark_failed("out of memory \udcff"))]
        )
    store = Store(tmp_path)
    assert store.records["a"].status == "failed"
    assert store.read_tubes(store.records.values()) == {"a": successful_result.tubes}


def test_relinking_does_not_write_detections(tmp_path):
    original = create_result("a")
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results([original])
        inode = (tmp_path / "detections/part-000000.parquet").stat().st_ino
        store.commit_results([replace(original, tubes=original.tubes[:1])])
        assert store.read_tubes(store.records.values()) == {"a": original.tubes[:1]}
        assert len(store.read_detections(store.records["a"])) == 20
    assert inode == (tmp_path / "detections/part-000000.parquet").stat().st_ino


def test_crash_at_any_commit_step_is_recovered_atomically(tmp_path, small_files, monkeypatch):
    """Copy the store before each rename and fsync of a commit, as SIGKILL would leave it."""
    old, new = (
        [create_result("a"), create_result("b")],
        [create_result("a", 1, 30), create_result("c", 2, 30)],
    )
    snapshots = []

    def wrap_with_snapshot(function):
        def call_function(*arguments):
            snapshots.append(shutil.copytree(tmp_path / "store", tmp_path / str(len(snapshots))))
            return function(*arguments)

        return call_function

    with Store.open_for_writing(tmp_path / "store") as store:
        store.commit_results(old)
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", wrap_with_snapshot(Path.replace))
            patch.setattr(os, "fsync", wrap_with_snapshot(os.fsync))
            store.commit_results(new)

    outcomes = []
    for root in snapshots:
        counts = pd.read_parquet(root / "boxes").video.value_counts()
        assert counts["a"] in (39, 59) and counts["b"] == 39 and counts.get("c", 59) == 59
        videos = pd.read_parquet(root / "videos").video
        assert videos.is_unique and set(videos) <= set(counts.index)
        with Store.open_for_writing(root) as store:
            outcomes.append("c" in store.records)
            expected = {item.record.video: item for item in (old + new if outcomes[-1] else old)}
            assert store.records == {video: item.record for video, item in expected.items()}
            assert store.read_tubes(store.records.values()) == {
                video: item.tubes for video, item in expected.items()
            }
        assert not list(root.rglob(".tmp-*"))
    assert outcomes == sorted(outcomes) and set(outcomes) == {False, True}


def test_disk_full_error_leaves_store_unchanged(tmp_path):
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results([create_result("a")])
        before = read_all_files(tmp_path)
        with pytest.raises(DiskFullError, match="disk is full"), limit_file_size(20_000):
            store.commit_results(
                [create_result("a", 1), create_result("b", frame_count=1000, tube_count=9)]
            )
        assert read_all_files(tmp_path) == before
        store.commit_results([create_result("b")])
        assert list(store.records) == ["a", "b"]


def test_second_writer_and_reader_cannot_write(tmp_path):
    with Store.open_for_writing(tmp_path):
        with pytest.raises(StoreError, match="Another run"), Store.open_for_writing(tmp_path):
            pass
        with pytest.raises(StoreError, match="open for reading"):
            Store(tmp_path).commit_results([create_result("a")])


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("store.json", json.dumps({"format": 99}), "Upgrade"),
        ("store.json", "{", "corrupt"),
        ("videos", "user data", "not a store"),
    ],
)
def test_invalid_store_directory_is_rejected_unchanged(tmp_path, file, text, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(StoreError, match=message), Store.open_for_writing(tmp_path):
        pass
    assert read_all_files(tmp_path) == {tmp_path / file: text.encode()}


def test_embeddings_are_scanned_without_decoding_unless_the_file_was_adopted(tmp_path):
    result = create_tracked_result("a", frame_count=3000, embedding_size=900)
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results([result])
    entries = json.loads((tmp_path / "manifest.json").read_text())["files"]
    assert entries["embeddings/part-000000.parquet"]["is_contiguous"]
    for _ in range(2):
        [(_, block)] = Store(tmp_path).scan_embeddings(store.records.values())
        assert_arrays_equal(block, result.embeddings)
        (tmp_path / "manifest.json").unlink(missing_ok=True)


def test_cue_beyond_its_budget_or_the_disk_is_discarded_without_an_error(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(40, 64, 64), dtype=np.uint8)
    path = get_cue_path(tmp_path, "abcd", "parts", "key")
    for max_bytes, max_file_bytes in ((50_000, 10**9), (10**9, 50_000), (10**9, 164_500)):
        with limit_file_size(max_file_bytes), CueWriter(path, max_bytes) as writer:
            for row in noise:
                writer.append(row[None])
        assert read_all_files(tmp_path) == {}


def test_least_recently_used_cues_are_evicted_unless_they_were_extracted(tmp_path):
    paths = [get_cue_path(tmp_path / "cues", f"ab{i}", "flow", "key") for i in range(4)]
    for index, path in enumerate(paths):
        with CueWriter(path):
            pass
        os.utime(path, (index, index))
    index = pd.DataFrame({"flow": [str(paths[0])], "parts": ["parts.h5"]})
    index.to_parquet(tmp_path / "extracted.parquet")
    assert is_cue_cached(paths[1])
    evict_cues(tmp_path / "cues", 2 * paths[0].stat().st_size)
    assert [path.exists() for path in paths] == [True, True, False, True]


def test_cue_file_round_trip(tmp_path):
    flow = np.random.default_rng(0).integers(256, size=(7, 12, 16, 2), dtype=np.uint8)
    path = get_cue_path(tmp_path / "cues", "abcd", "flow", "key")
    with CueWriter(path, scale=16, size=(16, 12), preset="default") as writer:
        writer.append(flow[:3], [0, 2, 4])
        writer.append(flow[3:], [6, 8, 10, 12])
        assert not path.exists()
        with pytest.raises(ValueError, match="Cannot add"):
            writer.append(flow[:, :5])
    assert find_newest_cue(tmp_path / "cues", "abcd", "flow") == path
    assert find_newest_cue(tmp_path / "cues", "abcd", "parts") is None
    with CueReader(path) as reader:
        np.testing.assert_array_equal(list(reader), flow)
        np.testing.assert_array_equal(reader[2:5], flow[2:5])
        np.testing.assert_array_equal(reader.read_at_frame(5), flow[2])
        assert reader.attributes == {"scale": 16, "size": [16, 12], "preset": "default"}


def test_disk_full_error_leaves_no_cue_file(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(40, 64, 64), dtype=np.uint8)
    path = get_cue_path(tmp_path, "abcd", "parts", "key")
    with pytest.raises(DiskFullError), limit_file_size(50_000), CueWriter(path) as writer:
        writer.append(noise)
    assert read_all_files(tmp_path) == {}


def test_remove_videos_preserves_cues_of_duplicates(tmp_path):
    with Store.open_for_writing(tmp_path) as store:
        store.commit_results([create_result("a"), create_result("copy of a")])
        path = get_cue_path(store.cues_directory, "ab0", "flow", "key")
        with CueWriter(path):
            pass
        store.remove_videos(["a"])
        assert path.exists() and store.measure_disk_usage()["cues"] > 0
        store.remove_videos(["copy of a"])
        assert not path.exists()


def test_record_fields_match_videos_columns():
    assert {field.name for field in fields(VideoRecord)} == set(SCHEMAS["videos"].names)


def test_records_are_decoded_by_column_name(monkeypatch):
    record = replace(create_result("a").record, width=320, height=240, stamp="1:2:3")
    rows = encode_records([record])
    rows = rows.select(rows.column_names[::-1])
    monkeypatch.setitem(SCHEMAS, "videos", rows.schema)
    assert decode_records(rows) == [record]
