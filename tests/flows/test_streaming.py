"""`tubeflow stream` on files and loopback streams, with networks that recognise coloured boxes."""

import gc
import json
import os
import signal
import sys
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from tubeflow.cli import app
from tubeflow.errors import ConfigurationError, StoreError, VideoError
from tubeflow.flows import streaming
from tubeflow.networks.batch_executor import BatchExecutor
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.loading.descriptor_model import DescriptorExtractor
from tubeflow.networks.protocols import PersonBoxes
from tubeflow.storage.store import Store
from tubeflow.storage.video import Frame, VideoInfo
from tubeflow.stream_command import print_stream_events
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.inference import tube_events
from tubeflow.tasks.inference.streaming import StreamScorer
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame
from tubeflow.tasks.reporting.store_status import group_records_by_state

FPS, FRAME_COUNT, SIZE = 25, 100, (96, 96)
SECRET = "s3cret"
SETTINGS = ["link.window_s=0.3", "link.label_threshold=0.4", "link.no_action_weight=0"]
CONFIG = RunConfig.load_for_model("jhmdb", SETTINGS)
RED_LABEL, BLUE_LABEL = CONFIG.card.labels[:2]


class ColourNetworks:
    """Detects the saturated pixels as one person, whose colour selects the label."""

    def segment_parts(self, batch):
        return np.zeros((len(batch.images), *batch.output_size[::-1]), np.uint8)

    def detect_people(self, batch):
        rows, columns = np.nonzero(np.ptp(batch.images[0], axis=2) > 100)
        boxes = [[columns.min(), rows.min(), columns.max(), rows.max()]] if len(rows) else []
        boxes = np.array(boxes, np.float32).reshape(-1, 4)
        return [PersonBoxes(boxes, np.full(len(boxes), 0.9999), np.zeros((len(boxes), 1)))]

    def encode_images(self, images):
        return np.array([x[len(x) // 2, x.shape[1] // 2] for x in images], np.float32)

    def compute_logits(self, embeddings, times_s):
        return embeddings[:, [-3, -1]] / 255

    def compute_probabilities(self, logits):
        return np.pad(logits, ((0, 0), (0, len(CONFIG.card.labels) - 2)))


@pytest.fixture(autouse=True)
def components(monkeypatch):
    networks = ColourNetworks()
    components = PipelineComponents(
        card=CONFIG.card, device=torch.device("cpu"), sampling_fps=12.5, key_frame_interval_s=0.24,
        clip_type="descriptor", score_type="independent", executor=BatchExecutor(4),
        part_segmenter=networks, person_detector=networks, image_encoder=networks,
        feature_extractor=DescriptorExtractor(), action_scorer=networks,
    )  # fmt: skip
    monkeypatch.setattr(streaming, "load_worker_model", lambda context, worker: components)
    monkeypatch.setattr(streaming, "IDLE_TIMEOUT_S", 600)
    return components


def draw_scene(index, size=SIZE, is_visible=True):
    """A box on a fixed texture, which is red for 50 frames and then blue for 50."""
    width, height = size
    texture = 90 + 70 * (np.add.outer(np.arange(8), np.arange(8)) % 2)
    gray = texture[np.arange(height) * 8 // height][:, np.arange(width) * 8 // width]
    image = np.repeat(gray[..., None], 3, 2).astype(np.uint8)
    if is_visible:
        colour = (230, 20, 20) if index % 100 < 50 else (20, 20, 230)
        image[height // 3 : 2 * height // 3, width // 3 : width // 2] = colour
    return image


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("streaming") / "clip.ts"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, options={"bf": "0"})
        stream.cctx.width, stream.cctx.height = SIZE
        for index in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(draw_scene(index), "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def serve_clip(clip):
    """A function that serves the clip over HTTP, and returns a URL with credentials."""
    with ExitStack() as stack:

        def start_server(declares_length=True, after_content=lambda: None):
            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    length = f"Content-Length: {clip.stat().st_size}\r\n" * declares_length
                    with suppress(ConnectionError):
                        self.wfile.write(f"HTTP/1.0 200 OK\r\n{length}\r\n".encode())
                        self.wfile.write(clip.read_bytes())
                        after_content()

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            stack.callback(server.shutdown)
            return f"http://user:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}?key={SECRET}"

        yield start_server


def collect_events(source, on_event=lambda run, event: None, **options):
    events = []

    def record_event(event):
        events.append(event)
        on_event(run, event)

    options = {"model": "jhmdb", "settings": SETTINGS, "max_lag_s": np.inf} | options
    with streaming.open_stream_run(str(source), **options) as run:
        run.process_frames(record_event)
    return events


def assert_tubes_are_complete(events):
    for tube_id in range(max(event["tube_id"] for event in events) + 1):
        kinds = [event["event"] for event in events if event["tube_id"] == tube_id]
        assert kinds == ["start", *["update"] * (len(kinds) - 2), "end"]
    assert [event["frame"] for event in events] == sorted(event["frame"] for event in events)


def test_loopback_stream_prints_the_events_of_the_file(clip, serve_clip, tmp_path):
    results = {}
    for name, source in {"file": str(clip), "live": serve_clip()}.items():
        arguments = ["stream", source, "--model", "jhmdb", "--store", str(tmp_path / name)]
        arguments += ["--max-lag", "inf", *(f"--set={setting}" for setting in SETTINGS)]
        results[name] = result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0
        assert "Finished tubes go to" in result.stderr
    assert results["live"].stdout == results["file"].stdout
    events = list(map(json.loads, results["live"].stdout.splitlines()))
    assert_tubes_are_complete(events)
    red, blue = (event for event in events if event["event"] == "end")
    assert (red["label"], blue["label"]) == (RED_LABEL, BLUE_LABEL)
    assert (red["actor_id"], blue["actor_id"], blue["stop_frame"]) == (0, 0, FRAME_COUNT)
    assert red["stop_s"] == pytest.approx(2, abs=0.5)
    assert blue["start_s"] == pytest.approx(2, abs=0.5)
    np.testing.assert_allclose(blue["box"], (32, 32, 48, 64), atol=2)

    assert SECRET not in results["live"].output
    store = Store(tmp_path / "live")
    assert SECRET not in f"{store.records}{store.settings}"
    assert store.read_table("tubes")["label"].to_pylist() == [RED_LABEL, BLUE_LABEL]
    assert len(group_records_by_state(store)["done"]) == 1


def test_long_tubes_are_split_and_committed_in_segments(clip, tmp_path, monkeypatch):
    monkeypatch.setattr(tube_events, "MAX_TUBE_S", 0.8)
    monkeypatch.setattr(streaming, "SEGMENT_S", 0.5)
    events = collect_events(clip, store=tmp_path / "store", name="door")
    assert_tubes_are_complete([event.to_dict() for event in events])
    store = Store(tmp_path / "store")
    assert len(store.records) >= 3
    assert all(video.startswith("door/") for video in store.records)
    columns = ["actor_id", "label", "start_frame", "stop_frame", "start_s", "stop_s"]
    rows = store.read_table("tubes").select(columns).to_pylist()
    expected = [tuple(getattr(x, name) for name in columns) for x in events if x.tube]
    assert Counter(tuple(row.values()) for row in rows) == Counter(expected)
    assert max(row["stop_frame"] - row["start_frame"] for row in rows) == 0.8 * FPS

    with pytest.raises(StoreError, match=r"jhmdb\. Use another --store"):
        collect_events(clip, store=tmp_path / "store", model="ucf101")


def test_interrupt_ends_and_stores_open_tubes(clip, tmp_path, monkeypatch):
    lines = []

    class InterruptingOutput:
        def write(self, text):
            if not lines:
                signal.raise_signal(signal.SIGINT)
            lines.append(text)

        def flush(self):
            pass

    handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(sys, "stdout", InterruptingOutput())
    print_stream_events(str(clip), model="jhmdb", settings=SETTINGS, store=tmp_path / "store")
    events = list(map(json.loads, "".join(lines).splitlines()))
    assert_tubes_are_complete(events)
    stop_frames = Store(tmp_path / "store").read_table("tubes")["stop_frame"].to_pylist()
    assert stop_frames == [events[-1]["stop_frame"]]
    assert stop_frames[0] < 50
    assert signal.getsignal(signal.SIGINT) is handler


def test_closed_pipe_ends_the_run(clip, tmp_path, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as output:
        monkeypatch.setattr(sys, "stdout", output)
        print_stream_events(str(clip), model="jhmdb", settings=SETTINGS, store=tmp_path / "store")
    assert Store(tmp_path / "store").read_table("tubes")["label"].to_pylist() == [RED_LABEL]


def test_outage_ends_tubes_and_reconnection_starts_new_ones(serve_clip, monkeypatch, caplog):
    monkeypatch.setattr(streaming, "IDLE_TIMEOUT_S", 0.5)
    may_disconnect = threading.Event()

    def handle_event(run, event):
        if event.event == "end" and event.frame >= FRAME_COUNT - 5:
            may_disconnect.set()
        if event.event == "start" and event.frame >= FRAME_COUNT:
            run.request_stop()

    events = collect_events(serve_clip(False, partial(may_disconnect.wait, 60)), handle_event)
    assert_tubes_are_complete([event.to_dict() for event in events])
    assert may_disconnect.is_set()
    assert events[-1].start_frame >= FRAME_COUNT - 5
    assert events[-1].actor_id > events[0].actor_id
    assert "reconnected" in caplog.text
    assert SECRET not in caplog.text


def test_read_error_is_raised_after_open_tubes_have_ended(clip, tmp_path, monkeypatch):
    def read_truncated_frames(*arguments):
        yield from create_frames(range(40))
        raise VideoError("truncated")

    monkeypatch.setattr(streaming, "read_frames", read_truncated_frames)
    with pytest.raises(VideoError, match="truncated"):
        collect_events(clip, store=tmp_path / "store")
    assert Store(tmp_path / "store").read_table("tubes")["stop_frame"].to_pylist() == [40]


@pytest.mark.parametrize("source", [f"ftp://user:{SECRET}@127.0.0.1/a", f"{SECRET}.mp4"])
def test_invalid_source_is_not_echoed_and_creates_no_store(source, tmp_path):
    with pytest.raises(ConfigurationError, match="existing file") as raised:
        collect_events(source, store=tmp_path / "store")
    assert SECRET not in str(raised.value)
    assert not (tmp_path / "store").exists()


def create_frames(indices, is_visible=lambda index: True):
    for index in indices:
        draw_image = partial(draw_scene, index, is_visible=is_visible(index))
        yield Frame(index, index / FPS, (index + 1) / FPS, draw_image)


def test_look_ahead_and_buffers_are_bounded_despite_misses_and_dropped_frames(components):
    read_indices, look_aheads, events, frame_counts = [], [], [], []
    linker = tube_events.TubeEventLinker(CONFIG.card.labels, FPS, CONFIG.settings.link)

    def read_frames():
        indices = (index for index in range(400) if not 120 <= index < 135)
        for frame in create_frames(indices, lambda i: not (62 <= i < 84 or 200 <= i < 330)):
            read_indices.append(frame.index)
            yield frame

    def record_interval(scored):
        look_aheads.append(sum(index > scored.last_frame for index in read_indices))
        events.extend(linker.link_interval(scored))
        if len(look_aheads) % 30 == 0:
            frame_counts.append(sum(type(x) is SampledFrame for x in gc.get_objects()))

    scorer = StreamScorer(components, CONFIG.settings, CONFIG.labels)
    gc.collect()
    scorer.score_frames(read_frames(), VideoInfo(*SIZE, FPS, 0), record_interval)
    assert max(look_aheads) <= 0.8 * FPS
    assert max(frame_counts) < 150
    assert_tubes_are_complete([event.to_dict() for event in events])
    ends = [event for event in events if event.tube]
    assert {event.actor_id for event in ends if event.start_frame < 200} == {0}
    assert {event.actor_id for event in ends if event.start_frame >= 200} == {1}
    assert max(event.frame for event in ends if event.actor_id == 0) < 200 + 2 * FPS
