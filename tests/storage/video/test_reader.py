import importlib.util
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.video import (
    Numbering,
    Source,
    compute_fingerprint,
    probe_video,
    read_frames,
    read_spans,
    validate_decoder,
)

CONTAINERS = {"mp4": "libx264", "mkv": "libx264", "avi": "mpeg4", "flv": "libx264", "wmv": "wmv2"}
requires_decord = pytest.mark.skipif(
    not importlib.util.find_spec("decord"), reason="requires decord"
)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [*CONTAINERS.items(), ("ts", "libx264"), ("avi", "libx264"), ("h264", "libx264")],
)
def test_frames_are_ordered_and_have_timestamps(
    tmp_path, make_video, read_frame_number, suffix, codec
):
    path = make_video(tmp_path / f"it's: 100%d é.{suffix}", codec=codec)
    frames = list(read_frames(path))
    assert [read_frame_number(frame.to_rgb()) for frame in frames] == list(range(30))
    assert [frame.index for frame in frames] == list(range(30))
    offset = (suffix, codec) == ("avi", "libx264")  # with B-frames, AVI timestamps start at 1
    times = [*(frame.start_s for frame in frames), frames[-1].stop_s]
    np.testing.assert_allclose(times, (np.arange(31) + offset) / 25, atol=1e-6)
    np.testing.assert_allclose(frames[0].to_rgb((40, 24))[-1, 0], (200, 60, 20), atol=6)


def test_timestamp_numbering_repeats_frames_across_gaps(tmp_path, make_video, read_frame_number):
    path = make_video(tmp_path / "gaps.avi", 4, "mpeg4", ticks=[0, 1, 4, 5])
    assert [frame.start_s for frame in read_frames(path)] == pytest.approx([0, 0.04, 0.16, 0.2])
    frames = read_frames(path, Numbering("timestamps", 5))
    assert [(frame.index, read_frame_number(frame.to_rgb())) for frame in frames] == list(
        enumerate([0, 1, 1, 1, 2])
    )


def test_time_base_is_not_used_as_frame_rate(tmp_path, make_video):
    path = make_video(tmp_path / "screen.mkv", rate=1000, ticks=range(0, 1500, 50))
    assert probe_video(path).fps == pytest.approx(20)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, make_video, degrees, mirrored):
    unrotated = list(read_frames(make_video(tmp_path / "plain.mp4", 4)))[3].to_rgb()
    path = make_video(
        tmp_path / "rotated.mp4",
        4,
        configure_stream=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored),
    )
    expected = np.rot90(unrotated, degrees // 90)[:, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(list(read_frames(path))[3].to_rgb(), expected)
    assert (probe_video(path).height, probe_video(path).width) == expected.shape[:2]


def test_sample_aspect_ratio_is_applied(tmp_path, make_video):
    def set_aspect_ratio(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    path = make_video(tmp_path / "wide.mp4", 2, configure_stream=set_aspect_ratio)
    assert next(read_frames(path)).to_rgb().shape == (96, 240, 3)


@pytest.mark.parametrize("fraction", [0.3, 0.6, 0.9])
@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS.items())
def test_truncated_file_raises_video_error(tmp_path, make_video, suffix, codec, fraction):
    options = {"movflags": "frag_keyframe+empty_moov"} if suffix == "mp4" else {}
    path = make_video(tmp_path / f"a.{suffix}", 40, codec, **options)
    content = path.read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(VideoError, match=rf"a\.{suffix}.*(truncated|no frames)"):
        list(read_frames(path))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.mp4", b"", "empty"),
        ("page.mp4", b"<html>Not found</html>", "not a video"),
        ("notes.txt", b"some words\n" * 500, "no video stream"),
        ("absent.mp4", None, "no such file"),
    ],
)
def test_non_video_file_raises_video_error(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(VideoError, match=f"{name}.*{message}"):
        probe_video(tmp_path / name)


def test_size_and_duration_limits_raise_video_error(tmp_path, make_video):
    with pytest.raises(VideoError, match="limit of 8192 pixels"):
        probe_video(make_video(tmp_path / "wide.mp4", 1, size=(8200, 16)))
    with pytest.raises(VideoError, match="limit of 24 hours"):
        probe_video(make_video(tmp_path / "long.mkv", 2, rate=1, ticks=[0, 90_000]))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_read_spans_matches_sequential_decoding(tmp_path, make_video, read_frame_number, suffix):
    ticks = [index + index // 7 for index in range(900)]
    path = make_video(tmp_path / f"a.{suffix}", 900, CONTAINERS[suffix], (80, 32), ticks=ticks)
    spans = [(3, 6), (4, 8), (333, 335), (650, 651), (898, 905)]
    frames = read_spans(
        Source("a", path), [(start, stop, ticks[start] / 25) for start, stop in spans]
    )
    expected = [3, 4, 5, 6, 7, 333, 334, 650, 898, 899]
    assert [(frame.index, read_frame_number(frame.to_rgb())) for frame in frames] == [
        (index, index) for index in expected
    ]


def test_image_directory_is_read_as_video(tmp_path):
    for index in range(1, 12):
        Image.new("L", (8, 6), index).save(tmp_path / f"frame{index}.PNG")
    before = compute_fingerprint(tmp_path)
    for other_name in ("Thumbs.db", "._frame1.png", "cover.jpg"):
        (tmp_path / other_name).write_text("not a frame")
    assert [frame.to_rgb()[0, 0, 0] for frame in read_frames(tmp_path)] == list(range(1, 12))
    assert compute_fingerprint(tmp_path) == before
    (tmp_path / "frame12.png").write_text("broken")
    assert compute_fingerprint(tmp_path) != before
    with pytest.raises(VideoError, match="frame12"):
        [frame.to_rgb() for frame in read_frames(tmp_path)]


def test_real_videos_decode_completely(data):
    sizes = {}
    for path in (data / "everyday-videos").iterdir():
        info, frames = probe_video(path), list(read_frames(path))
        with av.open(path) as container:
            assert len(frames) == sum(1 for _ in container.decode(video=0))
        assert frames[0].start_s < 0.1
        assert frames[-1].to_rgb().shape == (info.height, info.width, 3)
        sizes[path.name] = info.width, info.height
    assert sizes["sideways movie.mov"] == (480, 640)
    assert sizes["weird_aspect.small.mpg"] == (501, 288)


@requires_decord
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_decord_matches_pyav_on_constant_rate_files(tmp_path, make_video, suffix):
    path = make_video(tmp_path / f"a.{suffix}", 70, CONTAINERS[suffix])
    for pyav_frame, decord_frame in zip(
        read_frames(path), read_frames(path, decoder="decord"), strict=True
    ):
        assert (decord_frame.index, decord_frame.start_s) == (
            pyav_frame.index,
            pytest.approx(pyav_frame.start_s),
        )
        assert np.abs(pyav_frame.to_rgb().astype(int) - decord_frame.to_rgb()).mean() < 1


@requires_decord
def test_decord_rejects_timestamp_gaps(tmp_path, make_video):
    path = make_video(tmp_path / "gaps.avi", 4, "mpeg4", ticks=[0, 1, 4, 5])
    with pytest.raises(VideoError, match=r"timestamps.*decoder=pyav"):
        next(read_frames(path, decoder="decord"))


@requires_decord
def test_decord_matches_pyav_or_rejects_real_files(data):
    rejected_names = set()
    for path in [*data.glob("ucf101/UCF-101/*/*.avi"), *data.glob("everyday-videos/*")]:
        try:
            pairs = list(zip(read_frames(path), read_frames(path, decoder="decord"), strict=True))
        except VideoError:
            rejected_names.add(path.stem)
            continue
        for pyav_frame, decord_frame in pairs[::10]:
            assert np.abs(pyav_frame.to_rgb().astype(int) - decord_frame.to_rgb()).mean() < 4, path
    assert {"v_Basketball_g16_c01", "v_Diving_g03_c01", "video_90"} <= rejected_names
    assert "chaplin" not in rejected_names


def test_missing_or_unknown_decoder_raises_configuration_error(tmp_path, make_video, monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", None)
    validate_decoder("pyav")
    with pytest.raises(ConfigurationError, match="Unknown decoder 'ffmpeg'"):
        validate_decoder("ffmpeg")
    with pytest.raises(ConfigurationError, match="decord is not installed"):
        validate_decoder("decord")
    with pytest.raises(ConfigurationError, match="decord is not installed"):
        next(read_frames(make_video(tmp_path / "a.mp4", 2), decoder="decord"))
