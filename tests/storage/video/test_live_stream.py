"""LiveStream against real HTTP and RTSP servers on the loopback interface."""

import base64
import io
import re
import socket
import socketserver
import struct
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from itertools import islice

import av
import numpy as np
import pytest
from PIL import Image

from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.video import LiveStream, read_frames

FPS = 50
SECRET = "s3cret"


@pytest.fixture
def start_server():
    """A function that serves `handle(handler)` for each connection, and returns `HOST:PORT`."""
    with ExitStack() as stack:

        def start_thread(handle):
            class Handler(socketserver.StreamRequestHandler):
                def handle(self):
                    with suppress(ConnectionError):
                        handle(self)

            server = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.02,)).start()
            stack.callback(server.shutdown)
            return f"127.0.0.1:{server.server_address[1]}"

        yield start_thread


@pytest.fixture
def clip(tmp_path, make_video):
    def disable_reordering(stream):
        stream.cctx.options = {"bf": "0", "g": "10"}

    return make_video(tmp_path / "a.ts", 60, rate=FPS, configure_stream=disable_reordering)


def read_request(handler):
    return b"".join(iter(lambda: handler.rfile.readline().strip(b"\r\n"), b"")).decode()


def send_in_real_time(handler, chunks, fps=FPS):
    start = time.monotonic()
    for index, chunk in enumerate(chunks):
        time.sleep(max(start + index / fps - time.monotonic(), 0))
        handler.wfile.write(chunk)


def serve_http(chunks, headers="", fps=FPS):
    def handle(handler):
        read_request(handler)
        handler.wfile.write(f"HTTP/1.0 200 OK\r\n{headers}\r\n".encode())
        send_in_real_time(handler, chunks, fps)

    return handle


def split_transport_stream(path):
    with av.open(path) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size][1:]
    return [part.tobytes() for part in np.split(np.fromfile(path, np.uint8), offsets)]


def serve_rtsp(path):
    """Serve H.264 as RTP over the RTSP connection, one NAL unit a packet (RFC 2326, RFC 6184)."""
    chunks, sequence_number = [], 0
    with av.open(path) as container:
        for index, packet in enumerate(packet for packet in container.demux() if packet.size):
            units = re.split(b"\0?\0\0\1", bytes(packet))[1:]
            chunks.append(b"")
            for unit in units:
                sequence_number += 1
                payload_type = 96 | 128 * (unit is units[-1])
                fields = 128, payload_type, sequence_number, index * 90_000 // FPS, 1
                chunks[-1] += struct.pack(">cBHBBHII", b"$", 0, 12 + len(unit), *fields) + unit
    description = "v=0\r\ns=a\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:a\r\n"
    token = base64.b64encode(f"user:{SECRET}".encode()).decode()

    def handle(handler):
        while request := read_request(handler):
            is_authorized = token in request
            body = description * (is_authorized and request.startswith("DESCRIBE"))
            lines = [
                "RTSP/1.0 " + ("200 OK" if is_authorized else "401 Unauthorized"),
                re.search(r"CSeq: \d+", request)[0],
                'WWW-Authenticate: Basic realm="a"',
                "Session: 1",
                "Transport: RTP/AVP/TCP;unicast;interleaved=0-1",
                f"Content-Length: {len(body)}\r\n\r\n{body}",
            ]
            handler.wfile.write("\r\n".join(lines).encode())
            if request.startswith("PLAY"):
                return send_in_real_time(handler, chunks)

    return handle


@pytest.mark.parametrize("protocol", ["http", "rtsp"])
def test_frames_resume_after_disconnection(start_server, clip, read_frame_number, caplog, protocol):
    handle = serve_rtsp(clip) if protocol == "rtsp" else serve_http(split_transport_stream(clip))
    address = start_server(handle)
    with LiveStream(f"{protocol}://user:{SECRET}@{address}/{SECRET}?key={SECRET}") as stream:
        frames = list(islice(stream.read_frames(), 70))
    assert (stream.info.width, stream.info.height, stream.info.fps) == (160, 96, FPS)
    numbers = [read_frame_number(frame.to_rgb()) for frame in frames]
    restart = numbers.index(0, 1)
    assert restart >= 58
    assert numbers == [*range(restart), *range(70 - restart)]
    np.testing.assert_array_equal(frames[5].to_rgb(), list(read_frames(clip))[5].to_rgb())
    indices = np.array([frame.index for frame in frames])
    assert indices[restart] > indices[restart - 1] + 1
    np.testing.assert_allclose([frame.start_s for frame in frames], indices / FPS, atol=1e-3)
    assert (stream.reconnect_count, stream.dropped_frame_count) == (1, 0)
    assert f"{protocol}://{address}: reconnected" in caplog.text
    assert SECRET not in caplog.text


def test_slow_consumer_receives_recent_frames(start_server, clip, read_frame_number, caplog):
    address = start_server(serve_http(split_transport_stream(clip)))
    numbers = []
    with (
        LiveStream(f"http://{address}", max_lag_s=0.1, reconnect_timeout_s=0) as stream,
        pytest.raises(VideoError, match="cannot read the stream"),
    ):
        for frame in stream.read_frames():
            numbers.append(read_frame_number(frame.to_rgb()))
            assert frame.index == numbers[-1]
            time.sleep(0.1)
    assert len(numbers) < 30
    assert numbers[-1] == 59
    assert len(numbers) + stream.dropped_frame_count == 60
    assert "slower than the stream; dropped" in caplog.text


def test_burst_is_not_dropped_and_declared_length_ends_stream(start_server, clip):
    content = clip.read_bytes()
    address = start_server(serve_http([content], f"Content-Length: {len(content)}\r\n"))
    with LiveStream(f"http://{address}", max_lag_s=0.5) as stream:
        assert [frame.index for frame in stream.read_frames()] == list(range(60))


def test_mjpeg_is_timed_by_arrival(start_server):
    Image.new("RGB", (64, 48)).save(jpeg := io.BytesIO(), "JPEG")
    header = b"--a\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
    content_type = "Content-Type: multipart/x-mixed-replace;boundary=a\r\n"
    address = start_server(serve_http([header + jpeg.getvalue() + b"\r\n"] * 99, content_type, 12))
    with LiveStream(f"http://{address}", max_lag_s=5) as stream:
        frames = list(islice(stream.read_frames(), 30))
    assert stream.info.fps == pytest.approx(12, rel=0.25)
    assert frames[29].start_s - frames[17].start_s == pytest.approx(1, rel=0.25)


def test_silent_connection_times_out(start_server, clip):
    def handle(handler):
        serve_http([clip.read_bytes()])(handler)
        handler.rfile.read()

    with LiveStream(f"http://{start_server(handle)}", timeout_s=0.5) as stream:
        assert len(list(islice(stream.read_frames(), 70))) == 70
        assert stream.reconnect_count == 1


def test_errors_omit_credentials(start_server, clip):
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        for source, message in [
            (f"http://a:{SECRET}@127.0.0.1:{unlistened.getsockname()[1]}/", "refused"),
            (f"rtsp://wrong:{SECRET}@{start_server(serve_rtsp(clip))}/{SECRET}", "401"),
            (f"rtsp://user:{SECRET}/x@127.0.0.1", "Percent-encode"),
            (f"file:///{SECRET}", "must be"),
        ]:
            with pytest.raises((VideoError, ConfigurationError), match=message) as caught:
                LiveStream(source).__enter__()
            assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_missing_camera_raises_video_error(tmp_path):
    with pytest.raises(VideoError, match="cannot read the stream"):
        LiveStream(f"camera:{tmp_path}/video0").__enter__()
