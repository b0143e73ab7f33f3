import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

import tvl1
from tubeflow.storage.video import VideoInfo
from tubeflow.tasks.preprocessing.frame_sampling import (
    SampledFrame,
    SamplingGrid,
    split_into_intervals,
)
from tubeflow.tasks.preprocessing.optical_flow import compute_flow, dequantize_flow


def build_frames(images):
    return [SampledFrame(rgb, [(i, i / 25, (i + 1) / 25)]) for i, rgb in enumerate(images)]


def generate_texture(seed):
    noise = gaussian_filter(np.random.default_rng(seed).standard_normal((96, 128, 3)), (3, 3, 0))
    return (128 + 400 * noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("info", "grid"),
    [
        (VideoInfo(320, 240, 30, 0), SamplingGrid(320, 240, 1)),
        (VideoInfo(1920, 1080, 60, 0), SamplingGrid(427, 240, 2)),
        (VideoInfo(1080, 1920, 5, 0), SamplingGrid(240, 427, 1)),
        (VideoInfo(8000, 100, 25, 0), SamplingGrid(720, 9, 1)),
    ],
)
def test_sampling_grid_bounds_size_and_frame_rate(info, grid):
    assert SamplingGrid.from_video_info(info) == grid


@pytest.mark.parametrize("frame_count", [1, 2, 16, 17, 35])
def test_compute_flow_recovers_a_pan_on_every_frame(frame_count):
    panning = build_frames(np.roll(generate_texture(0), 2 * i, axis=1) for i in range(frame_count))
    frames = list(compute_flow(panning, tvl1.Options()))
    assert [frame.index for frame in frames] == list(range(frame_count))
    shifts = [np.median(dequantize_flow(frame.flow), axis=(0, 1)) for frame in frames]
    np.testing.assert_allclose(shifts, [[2 * (frame_count > 1), 0]] * frame_count, atol=0.2)


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_intervals_cover_each_frame_once_within_its_shot(shot_lengths):
    frames = build_frames([None] * sum(shot_lengths))
    for frame, shot in zip(frames, np.repeat(range(len(shot_lengths)), shot_lengths), strict=True):
        frame.shot = shot
    intervals = list(split_into_intervals(frames, 8))
    assert [frame.index for interval in intervals for frame in interval.exclusive_frames] == list(
        range(len(frames))
    )
    assert all(len(interval.frames) <= 11 for interval in intervals)
    assert all(interval.frames[0].shot == interval.frames[-1].shot for interval in intervals)
    assert sum(not interval.has_predecessor for interval in intervals) == len(shot_lengths)
    assert sum(not interval.has_successor for interval in intervals) == len(shot_lengths)


def test_stride_1_puts_a_key_frame_on_every_frame():
    intervals = split_into_intervals(build_frames([None] * 5), stride=1)
    assert [frame.index for x in intervals for frame in x.new_key_frames] == [0, 1, 2, 3, 4]


def test_flow_is_not_computed_while_only_noise_and_light_change(monkeypatch):
    random, texture, stream, pair_counts = (
        np.random.default_rng(0),
        generate_texture(0),
        tvl1.stream,
        [],
    )

    def count_pairs(*args, **kwargs):
        for flow in stream(*args, **kwargs):
            pair_counts.append(1)
            yield flow

    monkeypatch.setattr("tvl1.stream", count_pairs)
    images = [
        np.roll(texture, 2 * np.clip(i - 20, 0, 5), axis=1) * (0.8 + i / 400) for i in range(40)
    ]
    images = [(x + random.normal(0, 1, x.shape)).clip(0, 255).astype(np.uint8) for x in images]
    frames = list(compute_flow(build_frames(images), tvl1.Options()))
    shifts = [np.median(dequantize_flow(frame.flow[..., 0])) for frame in frames]
    np.testing.assert_allclose(shifts, [0] * 20 + [2] * 5 + [0] * 15, atol=0.2)
    assert len(pair_counts) <= 8
