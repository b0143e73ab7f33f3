"""Fixtures that the tests of several packages share."""

import logging
import os
import runpy
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest

from ojla import Tube
from tubeflow.storage.store import Store
from tubeflow.storage.store.cue_files import CueWriter, get_cue_path
from tubeflow.storage.store.schemas import VideoRecord, VideoResult
from tubeflow.storage.store.video_discovery import find_videos, identify_video


@pytest.fixture(scope="session")
def data():
    """The directory of real sample data: ucf101/, jhmdb/, middlebury/ and so on."""
    directory = os.environ.get("TUBEFLOW_TEST_DATA")
    if not directory:
        pytest.skip("requires real data: set TUBEFLOW_TEST_DATA to its directory")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def make_video():
    """A function that writes a video whose frames show their index as binary bars."""

    def write_video(
        path, frame_count=30, codec="libx264", size=(160, 96), rate=25, ticks=None, **options
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        width, height = size
        configure_stream = options.pop("configure_stream", lambda stream: None)
        with path.open("wb") as file, av.open(file, "w", format=None, options=options) as container:
            stream = container.add_stream(codec, rate, options={"g": "50"})
            stream.cctx.width, stream.cctx.height = size
            configure_stream(stream)
            for index in range(frame_count):
                pixels = np.full((height, width, 3), (200, 60, 20), np.uint8)
                bits = index >> (np.arange(width) * 10 // width) & 1
                pixels[: height // 2] = 255 * bits[:, None]
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
                frame.pts = ticks[index] if ticks else index
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return write_video


@pytest.fixture(scope="session")
def read_frame_number():
    """A function that decodes the index in an image from `make_video`."""

    def decode_bars(rgb):
        height, width = rgb.shape[:2]
        bars = rgb[height // 4, ((np.arange(10) + 0.5) * width / 10).astype(int), 1] > 128
        return int((bars << np.arange(10)).sum())

    return decode_bars


@pytest.fixture
def store(tmp_path, make_video):
    """Two finished videos and a failed one, with names and labels that require escaping."""
    labels = ("=1+1", "<script>document.title='ran'</script>", 'café, "au lait"')
    boxes = np.arange(12, dtype=np.float32)[:, None] * (4, 0, 4, 0) + (10, 56, 40, 90)
    tubes = [
        Tube(0, 0.9, 3, boxes, np.full(12, 0.9), 0),
        Tube(1, 0.6, 10, boxes[:10] + 0.25, np.full(10, 0.6), 1),
        Tube(2, 0.1, 28, boxes[:2], np.full(2, 0.1), 1),
    ]
    make_video(tmp_path / "videos/-a/clip.mp4")
    make_video(tmp_path / "videos/<img src=x onerror=alert(1)>.avi", codec="mpeg4")
    with Store.open_for_writing(tmp_path / "store") as store:
        for source in find_videos([tmp_path / "videos"]):
            record = replace(
                identify_video(source),
                frames=30, fps=25, width=160, height=96, labels=labels, model="m",
            )  # fmt: skip
            store.commit_results([VideoResult(record, None, tubes)])
            cues = {"flow": np.full((30, 24, 40, 2), (160, 128)), "parts": np.ones((30, 24, 40))}
            for kind, cue in cues.items():
                path = get_cue_path(store.cues_directory, record.fingerprint, kind, "k")
                with CueWriter(path, scale=8, offset=128) as writer:
                    writer.append(cue.astype(np.uint8))
        store.commit_results([VideoResult(VideoRecord("broken.mp4").mark_failed("cut <b>off</b>"))])
    return Store(tmp_path / "store")


@pytest.fixture(autouse=True)
def restore_package_logger():
    """Undo `configure_logging`, which every command calls."""
    logger = logging.getLogger("tubeflow")
    handlers, level, propagate = list(logger.handlers), logger.level, logger.propagate
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


@pytest.fixture(scope="session")
def session_s3_server():
    server_class = runpy.run_path(str(Path(__file__).with_name("s3_server.py")))["S3Server"]
    with server_class().serve_requests() as server:
        yield server


@pytest.fixture
def s3_server(session_s3_server, monkeypatch, tmp_path):
    """An S3 server on loopback, which the environment selects, with short timeouts."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in session_s3_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tubeflow.storage.filesystem.RETRY_DELAY_S", 0)
    session_s3_server.select_failure = lambda method, path: None
    return session_s3_server


@pytest.fixture
def bucket(s3_server):
    """The URL of an empty bucket."""
    return s3_server.create_bucket()
