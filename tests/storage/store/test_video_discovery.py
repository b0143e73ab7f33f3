import os
import shutil

import pytest

from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.store import video_discovery
from tubeflow.storage.store.video_discovery import (
    find_missing_videos,
    find_videos,
    identify_video,
    is_file_unchanged,
)
from tubeflow.storage.video import Source


def write_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(name))
    return root


def create_records(*paths):
    return {source.video: identify_video(source) for source in find_videos(paths)}


def find_video_names(*paths, stored_records=None):
    return [source.video for source in find_videos(paths, stored_records)]


def test_hidden_files_other_files_and_stores_are_skipped(tmp_path):
    write_files(
        tmp_path, "A.MOV", "día 1/it's.mp4", "notes.txt", "._A.MOV", ".trash/b.mp4",
        "out/store.json", "out/tubes/x", "out/renders/A.mp4", "latin\udce9.avi",
    )  # fmt: skip
    (tmp_path / "loop").symlink_to(tmp_path)
    assert find_video_names(tmp_path, tmp_path / "A.MOV") == [
        "A.MOV",
        "día 1/it's.mp4",
        r"latin\udce9.avi",
    ]


def test_equal_file_names_get_unique_video_names(tmp_path):
    write_files(tmp_path, "a/clip.mp4", "b/clip.mp4", "b/other.mp4")
    assert find_video_names(tmp_path / "a", tmp_path / "b") == [
        "a/clip.mp4",
        "b/clip.mp4",
        "other.mp4",
    ]
    stored_records = create_records(tmp_path / "a")
    assert find_video_names(tmp_path / "b/clip.mp4", stored_records=stored_records) == [
        "b/clip.mp4"
    ]
    assert find_video_names(tmp_path, stored_records=stored_records) == [
        "b/clip.mp4",
        "b/other.mp4",
        "clip.mp4",
    ]


def test_new_file_does_not_reuse_name_of_missing_video(tmp_path):
    stored_records = create_records(write_files(tmp_path, "a/clip.mp4", "b/clip.mp4") / "a")
    shutil.rmtree(tmp_path / "a")
    assert find_video_names(tmp_path / "b", stored_records=stored_records) == ["b/clip.mp4"]


def test_moved_directory_retains_names_without_hashing(tmp_path, monkeypatch):
    stored_records = create_records(write_files(tmp_path / "old", "x/1.mp4", "y/1.mp4"))
    (tmp_path / "old").rename(tmp_path / "new")
    monkeypatch.delattr(video_discovery, "compute_fingerprint")
    for source in find_videos([tmp_path], stored_records):
        assert source.path == tmp_path / "new" / source.video
        assert is_file_unchanged(source, stored_records[source.video])
        assert identify_video(source, stored_records[source.video]).path == str(source.path)


def test_duplicates_copied_to_another_directory_retain_their_names(tmp_path):
    write_files(tmp_path / "old", "1.mp4")
    shutil.copy(tmp_path / "old/1.mp4", tmp_path / "old/2.mp4")
    stored_records = create_records(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    assert find_videos([tmp_path], stored_records) == [
        Source(name, tmp_path / "new" / name) for name in stored_records
    ]


def test_replacement_with_same_size_and_mtime_changes_fingerprint(tmp_path):
    source = Source("a.mp4", write_files(tmp_path, "a.mp4") / "a.mp4")
    record, stat = identify_video(source), source.path.stat()
    while source.path.stat().st_ctime_ns == stat.st_ctime_ns:
        source.path.write_text("other")
        os.utime(source.path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert identify_video(source, record).fingerprint != record.fingerprint
    source.path.unlink()
    with pytest.raises(VideoError, match="cannot be read"):
        identify_video(source, record)


def test_find_missing_videos_searches_only_given_roots(tmp_path):
    stored_records = create_records(write_files(tmp_path, "a/1.mp4", "a/2.mp4", "ab/3.mp4"))
    (tmp_path / "a/1.mp4").unlink()
    (tmp_path / "ab/3.mp4").unlink()
    assert find_missing_videos([tmp_path / "a"], stored_records) == ["a/1.mp4"]
    with pytest.raises(ConfigurationError, match="contains no video"):
        find_missing_videos([tmp_path / "ab"], stored_records)
    with pytest.raises(ConfigurationError, match="no file or directory"):
        find_missing_videos([tmp_path / "unmounted"], stored_records)
