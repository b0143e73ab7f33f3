"""Videos and data sets at URLs, on servers that the tests start on loopback."""

import pickle
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from typer.testing import CliRunner

from tubeflow.cli import app
from tubeflow.errors import ConfigurationError
from tubeflow.storage import download_cache
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.filesystem import Url, parse_location
from tubeflow.storage.store import Store
from tubeflow.storage.store.video_discovery import (
    find_missing_videos,
    find_videos,
    identify_video,
    is_file_unchanged,
    locate_videos,
)
from tubeflow.storage.video import compute_fingerprint, read_frames

QUERY = "X-Amz-Signature=a%2Fb//secret"


@pytest.fixture
def clip(tmp_path, make_video):
    return make_video(tmp_path / "clip.mp4", 3)


@pytest.fixture
def http_server(clip, tmp_path, monkeypatch):
    """Serves `clip` to GET requests with QUERY, after answering with each of `statuses`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status = 200 if self.path.endswith(QUERY) else 403
            self.send_response(server.statuses.pop() if server.statuses else status)
            self.send_header("Content-Length", str(clip.stat().st_size))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(clip.read_bytes())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tubeflow.storage.filesystem.RETRY_DELAY_S", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def identify_videos(*paths, stored_records=None):
    return {source.video: identify_video(source) for source in find_videos(paths, stored_records)}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("s3://bucket/a b/", Url("s3://bucket/a b")),
        (Path("s3://bucket/x"), Url("s3://bucket/x")),
        ("file:///data/a%20b", Path("/data/a b")),
        ("12:30/clip.mp4", Path("12:30/clip.mp4")),
        ("C:/clip.mp4", Path("C:/clip.mp4")),
    ],
)
def test_parse_location(value, expected):
    assert parse_location(value) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ["status", "--store", "nosuch://bucket/x"],
        ["status", "--store", "memory://bucket/x"],
        ["detect", "nosuch://bucket/x"],
        ["export", "nosuch://bucket/x.csv"],
        ["extract", ".", "--denseflow", "memory://bucket/x"],
    ],
)
def test_unsupported_url_is_an_error_and_creates_nothing(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    error = CliRunner().invoke(app, arguments).exception
    assert isinstance(error, ConfigurationError) and "URL" in str(error)
    assert not list(tmp_path.iterdir())


def test_missing_extra_is_named(monkeypatch):
    def raise_import_error(protocol):
        raise ImportError(protocol)

    monkeypatch.setattr(fsspec, "get_filesystem_class", raise_import_error)
    with pytest.raises(ConfigurationError, match=r"tubeflow\[s3\]"):
        Store("s3://bucket/store")


def test_unchanged_objects_are_recognized_without_a_download(s3_server, bucket, clip):
    for key in ("day 1/a+b#1.mp4", "b.mp4", ".hidden/c.mp4", "notes.txt"):
        (bucket / "videos" / key).write_bytes(clip.read_bytes())
    (bucket / "videos-old/d.mp4").write_bytes(clip.read_bytes())
    records = identify_videos(f"{bucket}/videos")
    assert list(records) == ["b.mp4", "day 1/a+b#1.mp4"]
    assert records["b.mp4"].fingerprint == compute_fingerprint(clip)
    assert len(list(read_frames(records["day 1/a+b#1.mp4"].path))) == 3
    (bucket / "videos/b.mp4").write_bytes(clip.read_bytes()[::-1])
    s3_server.requests.clear()
    sources = find_videos([f"{bucket}/videos"], records)
    assert [is_file_unchanged(source, records[source.video]) for source in sources] == [False, True]
    assert not any(path.endswith(".mp4") for _, path in s3_server.requests)


def test_object_replaced_after_the_listing_is_not_read(bucket, clip):
    (bucket / "a.mp4").write_bytes(clip.read_bytes())
    [source] = find_videos([bucket])
    (bucket / "a.mp4").write_bytes(b"other")
    with pytest.raises(OSError, match="replaced during the run"):
        compute_fingerprint(source.path)


def test_failed_or_partial_listing_prunes_nothing(s3_server, bucket, clip, monkeypatch):
    for key in ("a.mp4", "b.mp4", "c.mp4"):
        (bucket / key).write_bytes(clip.read_bytes())
    records = identify_videos(bucket)
    (bucket / "c.mp4").send_request(lambda fs, key: fs.rm_file(key))
    s3_server.select_failure = lambda method, path: method == "GET" and "request"
    with pytest.raises(ConfigurationError, match="Cannot list"):
        find_missing_videos([bucket], records)
    monkeypatch.setattr(Url, "list_objects", lambda url: {"a.mp4": records["a.mp4"].stamp})
    assert find_missing_videos([bucket], records) == []
    s3_server.select_failure = lambda method, path: None
    assert find_missing_videos([bucket], records) == ["c.mp4"]


def test_other_fsspec_protocols_are_read(clip, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = Url(f"memory://{tmp_path.name}")
    (root / "day/a.mp4").write_bytes(clip.read_bytes())
    assert identify_videos(root)["day/a.mp4"].fingerprint == compute_fingerprint(clip)


def test_data_set_is_read_from_a_prefix(bucket, clip, tmp_path):
    (bucket / "hmdb/splits/run_test_split1.txt").write_bytes(b"a.avi 2\nb.avi 2\n")
    (bucket / "hmdb/videos/run/a.avi").write_bytes(clip.read_bytes())
    examples = load_dataset("hmdb51", f"{bucket}/hmdb").test
    assert [example.is_available for example in examples] == [True, False]
    annotation_path = tmp_path / "tubes.csv"
    annotation_path.write_text("video,tube_id,label,frame,x1,y1,x2,y2\na,0,run,0,1,1,50,50\n")
    [example] = load_dataset(annotation_path, f"{bucket}/hmdb/videos").test
    assert (example.source.video, len(example.tubes)) == ("run/a.avi", 1)


def test_signed_url_is_read_after_transient_errors_and_not_stored(http_server, clip):
    http_server.statuses = [503, 500]
    [source] = find_videos([f"{http_server.url}/my clip.mp4?{QUERY}"])
    http_server.statuses = [503]
    record = identify_video(pickle.loads(pickle.dumps(source)))
    assert (record.video, record.path) == ("my clip.mp4", f"{http_server.url}/my clip.mp4")
    assert record.fingerprint == compute_fingerprint(clip)
    assert "secret" not in repr((source, record))
    assert locate_videos([record])[record.video], "a refused request does not prove absence"


@pytest.mark.parametrize("status", [403, 404, 503])
def test_errors_omit_the_query_and_the_password(http_server, status):
    http_server.statuses = [status] * 20
    url = http_server.url.replace("//", "//user:secret@") + f"/a.mp4?{QUERY}"
    with pytest.raises(ConfigurationError, match=r"a\.mp4") as error:
        find_videos([url])
    assert "secret" not in "".join(traceback.format_exception(error.value))


def test_urls_that_differ_in_an_identifying_parameter_are_different_videos(http_server):
    records = identify_videos(*(f"{http_server.url}/watch?id={i}&{QUERY}" for i in (1, 2)))
    assert len({str(record.location) for record in records.values()}) == 2


def test_download_cache_evicts_only_copies_that_are_not_in_use(bucket, monkeypatch):
    monkeypatch.setattr(download_cache, "MAX_CACHE_BYTES", 0)
    for name in "abc":
        (bucket / name).write_bytes(name.encode())
    with download_cache.open_local_copy(bucket / "a") as first_path:
        with download_cache.open_local_copy(bucket / "b") as second_path:
            pass
        with download_cache.open_local_copy(bucket / "c"):
            assert first_path.read_text() == "a" and not second_path.exists()
    assert not first_path.parents[1].stat().st_mode & 0o077
