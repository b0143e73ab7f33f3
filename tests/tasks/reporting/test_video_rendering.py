import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.store.paths import build_video_output_path
from tubeflow.storage.video import probe_video, read_frames
from tubeflow.tasks.drawing import contact_sheet
from tubeflow.tasks.reporting import video_rendering
from tubeflow.tasks.reporting.overlays import get_label_colour
from tubeflow.tasks.reporting.video_rendering import render_videos

VIDEO_NAME = "-a/clip.mp4"


def test_render_draws_boxes_and_cues_on_correct_frames(store, read_frame_number):
    (path,) = render_videos(store, videos=[VIDEO_NAME], cues=["flow", "parts"])
    frames = list(read_frames(path))
    np.testing.assert_allclose([f.start_s for f in frames], np.arange(30) / 25, atol=1e-6)
    assert (probe_video(path).width, probe_video(path).height, probe_video(path).fps) == (
        480,
        96,
        25,
    )
    assert read_frame_number(frames[25].to_rgb()[:, :160]) == 25
    for index, colour in ((2, (200, 60, 20)), (5, get_label_colour(0)), (29, (200, 60, 20))):
        np.testing.assert_allclose(frames[index].to_rgb()[75, 18], colour, atol=40)
    np.testing.assert_allclose(frames[0].to_rgb()[50, 240], (255, 0, 0), atol=8)  # flow_x > 0
    with av.open(path) as container:
        assert container.streams.video[0].codec_context.pix_fmt == "yuv420p"


def test_render_writes_one_clip_per_tube(store, tmp_path, read_frame_number):
    paths = list(
        render_videos(store, tmp_path / "out", videos=[VIDEO_NAME], min_score=0.05, clips=True)
    )
    frame_indices = [
        [read_frame_number(frame.to_rgb()) for frame in read_frames(path)] for path in paths
    ]
    assert frame_indices == [list(range(3, 15)), list(range(10, 20)), [28, 29]]
    assert sorted((tmp_path / "out/-a").iterdir()) == paths
    assert len(list(render_videos(store, labels=["=1+1"], clips=True))) == 2
    with pytest.raises(ConfigurationError, match="lower --min-score"):
        list(render_videos(store, min_score=0.95, clips=True))


def test_render_skips_changed_video_and_raises_at_end(store, make_video):
    make_video(Path(store.records[VIDEO_NAME].path), 31)
    with pytest.raises(VideoError, match=r"1 of 2 videos.\n-a/clip.mp4: the file has changed"):
        list(render_videos(store))
    assert len(list(store.root.rglob("*.mp4"))) == 1


def test_contact_sheet_and_render_with_and_without_cues(store, tmp_path):
    with Image.open(contact_sheet(store, store.records[VIDEO_NAME], tmp_path / "a.jpg")) as sheet:
        assert sheet.size == (6 * 400, 3 * 240)
    shutil.rmtree(store.cues_directory)
    with Image.open(contact_sheet(store, store.records[VIDEO_NAME], tmp_path / "a.jpg")) as sheet:
        assert sheet.size == (6 * 400, 240)
    with pytest.raises(VideoError, match="has no cached flow"):
        list(render_videos(store, cues=["flow"]))


def test_open_encoders_are_bounded(store, tmp_path, monkeypatch, read_frame_number):
    monkeypatch.setattr(video_rendering, "MAX_OPEN_CLIPS", 1)
    directory, frame_indices = tmp_path / "out", []
    for path in render_videos(store, directory, videos=[VIDEO_NAME], min_score=0.05, clips=True):
        assert not list(directory.rglob(".tmp-*"))
        frame_indices.append([read_frame_number(frame.to_rgb()) for frame in read_frames(path)])
    assert sorted(frame_indices) == [list(range(3, 15)), list(range(10, 20)), [28, 29]]


def test_output_paths_are_distinct_and_writable(tmp_path):
    names = ["a_b", "a:b", "a/b", "a\\b", "/a/b", "../a/b", "a//b", "..", "", "a\0b", "d/" * 3000]
    names += [prefix + last for prefix in ("x" * 250, "é" * 300, "y" * 300 + "/") for last in "12"]
    for name in names:
        path = build_video_output_path(tmp_path, name, f".7.{'z' * 120}.mp4")
        assert path.resolve().is_relative_to(tmp_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    assert build_video_output_path(tmp_path, "a/b.mp4", ".xml") == tmp_path / "a/b.mp4.xml"
