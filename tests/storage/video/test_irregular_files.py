"""Files whose timestamps, headers or data are irregular, across containers and codecs."""

import importlib.util

import av
import numpy as np
import pytest
from av.stream import Disposition
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tubeflow.errors import VideoError
from tubeflow.storage.video import Source, probe_video, read_frames, read_spans
from tubeflow.storage.video.timestamps import DecodedImage, Timeline, assign_start_times

TS_PACKET_BYTES = 188
# Every encoder is given the options of all of them.
pytestmark = pytest.mark.filterwarnings("ignore:.*did not use these options")

BROADCAST_CODECS = ["libx264", "libx265", "mpeg2video"]


@pytest.fixture
def encode(tmp_path, make_video):
    """A function that writes a small video; `codec_options` go to the encoder."""

    def encode_video(name, codec="libx264", frame_count=40, codec_options=(), **options):
        def configure_stream(stream):
            stream.cctx.options |= {"x265-params": "log-level=none", **dict(codec_options)}

        options.setdefault("configure_stream", configure_stream)
        return make_video(tmp_path / name, frame_count, codec, (80, 32), **options)

    return encode_video


def read_times(path):
    frames = list(read_frames(path))
    return [*(frame.start_s for frame in frames), frames[-1].stop_s]


def assert_constant_rate(path, frame_count, fps=25):
    np.testing.assert_allclose(read_times(path), np.arange(frame_count + 1) / fps, atol=2e-3)
    assert probe_video(path).fps == pytest.approx(fps)


def find_pes_offsets(content):
    offsets = []
    for start in range(0, len(content), TS_PACKET_BYTES):
        payload = start + 4 + (1 + content[start + 4] if content[start + 3] & 0x20 else 0)
        if content[start + 1] & 0x40 and content[payload : payload + 4] == b"\0\0\1\xe0":
            offsets.append(payload)
    return offsets


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.dictionaries(st.sampled_from(range(2, 40, 3)), st.none() | st.integers(-99, 999)),
    st.sampled_from([5, 25, 60]),
)
def test_isolated_wrong_timestamps_do_not_shift_other_frames(wrong_ticks, fps):
    ticks = [wrong_ticks.get(index, index) for index in range(42)]
    images = [DecodedImage(None, None if tick is None else 7 + tick / fps) for tick in ticks]
    times = [time_s for _, time_s in assign_start_times(images, Timeline(7, 1 / fps))]
    assert np.all(np.diff(times) > 0)
    correct_indices = [index for index in range(42) if index not in wrong_ticks]
    np.testing.assert_allclose(np.take(times, correct_indices) * fps, correct_indices, atol=1e-6)


@pytest.mark.parametrize("codec", BROADCAST_CODECS)
@pytest.mark.parametrize("source_index", [None, 5, 38])
def test_missing_or_misplaced_pts_in_transport_stream(encode, codec, source_index):
    path = encode("a.ts", codec)
    content = bytearray(path.read_bytes())
    offsets = find_pes_offsets(content)
    for offset in offsets[12], offsets[27]:
        if source_index is None:
            content[offset + 7] = 0
            content[offset + 9 : offset + 9 + content[offset + 8]] = b"\xff" * content[offset + 8]
        else:
            content[offset + 10 : offset + 14] = content[offsets[source_index] + 10 :][:4]
    path.write_bytes(content)
    assert_constant_rate(path, 40)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("h264", "libx264"), ("hevc", "libx265"), ("m2v", "mpeg2video"), ("ivf", "libvpx")],
)
@pytest.mark.parametrize("fps", [10, 50])
def test_elementary_stream_has_its_declared_rate(encode, suffix, codec, fps):
    path = encode(f"a.{suffix}", codec, 20, rate=fps)
    assert probe_video(path).fps == fps
    np.testing.assert_allclose(np.diff(read_times(path))[1:-2], 1 / fps, atol=1e-3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv", "ts"])
@pytest.mark.parametrize(("pause_index", "pause_s"), [(3, 120), (25, 120), (25, 1)])
def test_pause_does_not_lower_frame_rate(encode, suffix, pause_index, pause_s):
    ticks = [index + 30 * pause_s * (index >= pause_index) for index in range(40)]
    path = encode(f"a.{suffix}", rate=30, ticks=ticks, codec_options={"bf": "0"})
    assert probe_video(path).fps == pytest.approx(30, rel=0.01)
    np.testing.assert_allclose(read_times(path), np.array([*ticks, ticks[-1] + 1]) / 30, atol=2e-3)


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "flv", "ts", "nut"])
@pytest.mark.parametrize("hours", [1, 23, 30])
def test_late_first_timestamp_is_not_duration(encode, suffix, hours):
    path = encode(f"a.{suffix}", output_ts_offset=str(3600 * hours))
    assert_constant_rate(path, 40)
    assert probe_video(path).frame_count == pytest.approx(40, abs=3)


@pytest.mark.parametrize(("suffix", "codec"), [("ts", "libx264"), ("mpg", "mpeg2video")])
@pytest.mark.parametrize("offsets_s", [(600, 0), (0, 0, 0), (30, 0), (0, 40_000)])
def test_concatenated_streams_have_continuous_times(encode, suffix, codec, offsets_s):
    parts = [
        encode(f"{index}.{suffix}", codec, 25, output_ts_offset=str(offset_s + 1))
        for index, offset_s in enumerate(offsets_s)
    ]
    parts[0].write_bytes(b"".join(part.read_bytes() for part in parts))
    times = read_times(parts[0])
    assert len(times) == 25 * len(parts) + 1
    assert times[-1] == pytest.approx(len(parts), abs=0.1)
    assert probe_video(parts[0]).frame_count <= 25 * len(parts)


def test_forward_splice_in_transport_stream_is_not_a_pause(encode):
    first, second = encode("a.ts", frame_count=25), encode("b.ts", output_ts_offset="600")
    first.write_bytes(first.read_bytes() + second.read_bytes())
    assert_constant_rate(first, 65)
    assert probe_video(first).frame_count == 65


@pytest.mark.parametrize("attribute", ["colorspace", "color_trc", "color_primaries"])
@pytest.mark.parametrize("code", [0, 3, 8, 10, 11, 12, 13, 14, 16, 18])
def test_any_colour_description_is_converted(encode, read_frame_number, attribute, code):
    field = {
        "colorspace": "matrix_coefficients",
        "color_trc": "transfer_characteristics",
        "color_primaries": "colour_primaries",
    }[attribute]
    source = encode("a.mp4", frame_count=2)
    path = source.with_suffix(".mkv")
    with av.open(source) as reader, av.open(path, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        bitstream_filter = av.BitStreamFilterContext(
            f"h264_metadata={field}={code}", reader.streams.video[0], stream
        )
        for packet in reader.demux():
            for filtered in bitstream_filter.filter(packet):
                filtered.stream = stream
                writer.mux(filtered)
    assert [read_frame_number(frame.to_rgb()) for frame in read_frames(path)] == [0, 1]


ZERO_FILL_CASES = [
    ("mkv", "libx264"), ("webm", "libvpx"), ("mp4", "libx264"), ("mov", "mpeg4"), ("avi", "mpeg4"),
    ("avi", "mjpeg"), ("flv", "libx264"), ("wmv", "wmv2"), ("ts", "libx265"), ("mpg", "mpeg2video"),
]  # fmt: skip


@pytest.mark.parametrize(("suffix", "codec"), ZERO_FILL_CASES)
@pytest.mark.parametrize("fractions", [(0.5, 1), (0.8, 1), (0.3, 0.7)])
def test_zero_filled_range_raises_video_error(encode, suffix, codec, fractions):
    def configure_stream(stream):
        stream.cctx.options = {"g": "1", "x265-params": "log-level=none", "strict": "-1"}

    options = {"movflags": "faststart"} if suffix in ("mp4", "mov") else {}
    path = encode(f"a.{suffix}", codec, 150, configure_stream=configure_stream, **options)
    content = bytearray(path.read_bytes())
    start, stop = (int(fraction * len(content)) for fraction in fractions)
    content[start:stop] = bytes(stop - start)
    path.write_bytes(content)
    with pytest.raises(VideoError, match=r"incomplete|truncated"):
        list(read_frames(path))


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "avi"])
def test_zero_padding_after_complete_video_is_accepted(encode, suffix):
    path = encode(f"a.{suffix}", "mpeg4")
    path.write_bytes(path.read_bytes() + bytes(4096))
    assert_constant_rate(path, 40)


@pytest.mark.parametrize("suffix", ["ts", "m2ts"])
@pytest.mark.parametrize("codec", BROADCAST_CODECS)
def test_truncated_transport_stream_raises_video_error(encode, suffix, codec):
    path = encode(f"a.{suffix}", codec)
    assert_constant_rate(path, 40)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(VideoError, match="truncated"):
        probe_video(path)


@pytest.mark.parametrize(
    ("suffix", "codec"), [("ts", "libx264"), ("ts", "mpeg2video"), ("h264", "libx264")]
)
def test_partial_last_frame_raises_video_error(tmp_path, suffix, codec):
    path = tmp_path / f"a.{suffix}"
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, width=80, height=64)
        for pixels in np.random.default_rng(0).integers(0, 256, (5, 64, 80, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    path.write_bytes(path.read_bytes()[: -2 * TS_PACKET_BYTES])
    with pytest.raises(VideoError, match="truncated within a frame"):
        list(read_frames(path))


@pytest.mark.skipif(not importlib.util.find_spec("decord"), reason="requires decord")
def test_decord_rejects_edit_list_that_hides_frames(encode):
    path = encode("a.mp4", codec_options={"bf": "0"})
    content = bytearray(path.read_bytes())
    offset = content.rindex(b"elst") + 12
    content[offset : offset + 4] = (int.from_bytes(content[offset : offset + 4]) // 2).to_bytes(4)
    path.write_bytes(content)
    assert len(list(read_frames(path))) == 20
    with pytest.raises(VideoError, match="decord counts 40 frames of 20"):
        next(read_frames(path, decoder="decord"))


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
@pytest.mark.parametrize(("first_count", "default_index"), [(1, 0), (1, 1), (20, 1)])
def test_main_stream_is_selected(tmp_path, suffix, first_count, default_index):
    path = tmp_path / f"a.{suffix}"
    with av.open(path, "w") as container:
        streams = [container.add_stream("mpeg4", 25, width=side, height=32) for side in (96, 64)]
        streams[default_index].disposition = Disposition.default
        for stream, frame_count in zip(streams, (first_count, 20), strict=True):
            for index in range(frame_count):
                image = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
                image.pts = index
                container.mux(stream.encode(image))
            container.mux(stream.encode())
    assert probe_video(path).width == 64
    assert_constant_rate(path, 20)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("codec", BROADCAST_CODECS)
def test_seek_in_open_gop_returns_requested_frame(encode, read_frame_number, suffix, codec):
    gop = "open-gop=1:scenecut=0:bframes=3:b-adapt=0:keyint=22"
    options = {"x264-params": gop, "x265-params": f"{gop}:log-level=none", "bf": "3", "g": "22"}
    source = Source("a", encode(f"a.{suffix}", codec, 290, options))
    for index in range(260, 268):
        [frame] = read_spans(source, [(index, index + 1, index / 25)])
        assert (frame.index, read_frame_number(frame.to_rgb())) == (index, index)
        assert frame.start_s == pytest.approx(index / 25)
    [frame] = read_spans(source, [(260, 261, 99.0)])
    assert read_frame_number(frame.to_rgb()) == 260


def save_series(directory, pattern, indices, level):
    for index in indices:
        Image.new("L", (8, 6), level + index).save(directory / pattern.format(index))


@pytest.mark.parametrize("frame_pattern", ["img_{:05}.png", "{}.png", "frame{}.bmp"])
@pytest.mark.parametrize("other_pattern", ["flow_x_{:05}.jpg", "x_{}.png", "{}_mask.png"])
def test_frame_directory_ignores_other_series(tmp_path, frame_pattern, other_pattern):
    save_series(tmp_path, frame_pattern, range(1, 11), 0)
    save_series(tmp_path, other_pattern, range(9), 128)
    assert [frame.to_rgb()[0, 0, 0] for frame in read_frames(tmp_path)] == list(range(1, 11))


@pytest.mark.parametrize("patterns", [("left{}.png", "right{}.png"), ("{}.png", "{}.jpg")])
def test_ambiguous_frame_directory_raises_video_error(tmp_path, patterns):
    for pattern in patterns:
        save_series(tmp_path, pattern, range(3), 0)
    with pytest.raises(VideoError, match="same frame number"):
        probe_video(tmp_path)


def test_16_bit_levels_are_scaled(tmp_path):
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    Image.fromarray(levels * 257).save(tmp_path / "1.png")
    np.testing.assert_array_equal(next(read_frames(tmp_path)).to_rgb()[..., 1], levels)
