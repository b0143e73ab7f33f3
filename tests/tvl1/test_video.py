import itertools
import multiprocessing
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvl1

BLACK_FRAMES = np.zeros((2, 8, 8), np.uint8)


@pytest.mark.parametrize("preset", tvl1.PRESETS)
def test_flow_is_independent_of_thread_count_and_previous_pairs(generate_frames, preset):
    frames = generate_frames(7, 45, 51)
    frames[2] = np.random.default_rng(0).integers(256, size=frames[2].shape)
    expected = np.concatenate([tvl1.flow(frames[i : i + 2], preset, 1) for i in range(6)])
    for threads in 1, 3, None:
        assert np.array_equal(tvl1.flow(frames, preset, threads), expected)
        assert np.array_equal(list(tvl1.stream(frames, preset, threads)), expected)


@pytest.mark.parametrize("threads", [1, 2])
def test_quantized_stream_equals_quantize_flow(generate_frames, threads):
    frames = generate_frames(4)
    levels = np.array(list(tvl1.stream(frames, threads=threads, quantized=True)))
    assert levels.dtype == np.uint8
    assert np.array_equal(levels, tvl1.quantize_flow(tvl1.flow(frames)))


def test_flow_is_thread_safe(generate_frames):
    videos = [generate_frames(4, dx=dx) for dx in range(6)]
    with ThreadPoolExecutor(3) as pool:
        concurrent_flows = list(pool.map(lambda frames: tvl1.flow(frames, threads=1), videos))
    assert np.array_equal(concurrent_flows, [tvl1.flow(frames) for frames in videos])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_flow_works_after_fork(generate_frames):
    expected = tvl1.flow(generate_frames(4), threads=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        child_flow = pool.apply_async(tvl1.flow, (generate_frames(4), "default", 2)).get(60)
    assert np.array_equal(child_flow, expected)


def test_second_process_loads_kernels_from_cache():
    tvl1.flow(BLACK_FRAMES)
    script = (
        "import numpy, tvl1, tvl1.solver; tvl1.flow(numpy.zeros((2, 9, 9), 'uint8'));"
        "assert not tvl1.solver.run_iterations.signatures"
    )
    assert subprocess.run([sys.executable, "-P", "-c", script]).returncode == 0


def test_flow_is_independent_of_memory_layout(generate_frames):
    frames = generate_frames(3)
    read_only = frames.copy()
    read_only.flags.writeable = False
    for equal_frames in (
        np.asfortranarray(frames),
        read_only,
        list(frames),
        frames.repeat(2, 2)[..., ::2],
    ):
        assert np.array_equal(tvl1.flow(equal_frames), tvl1.flow(frames))
        assert np.array_equal(list(tvl1.stream(equal_frames)), tvl1.flow(frames))


@pytest.mark.parametrize("preset", tvl1.PRESETS)
@pytest.mark.parametrize("intensities", [(0, 0), (255, 255), (0, 255)])
def test_uniform_frames_give_zero_flow(preset, intensities):
    frames = np.stack([np.full((37, 53), intensity, np.uint8) for intensity in intensities])
    assert abs(tvl1.flow(frames, preset)).max() < 1e-3


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    height=st.integers(1, 70),
    width=st.integers(1, 70),
    options=st.builds(
        tvl1.Options,
        method=st.sampled_from(["coupled", "opencv"]),
        data_weight=st.floats(1e-3, 100),
        theta=st.floats(1e-3, 100),
        scale_step=st.floats(0.25, 0.95),
        warps=st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 2)),
        iterations=st.tuples(st.integers(0, 12), st.integers(1, 40)),
    ),
)
def test_noise_of_any_size_gives_finite_deterministic_flow(height, width, options):
    noise = np.random.default_rng(0).integers(256, size=(2, height, width), dtype=np.uint8)
    flow = tvl1.flow(noise[[0, 1, 0, 1]], options, 1)
    assert np.isfinite(flow).all()
    assert np.array_equal(flow[0], flow[2])


@pytest.mark.parametrize("frame_count", [0, 1])
def test_fewer_than_two_frames_give_empty_result(frame_count):
    assert tvl1.flow(BLACK_FRAMES[:frame_count]).shape == (0, 8, 8, 2)
    assert list(tvl1.stream(BLACK_FRAMES[:frame_count])) == []


def test_stream_allows_source_to_reuse_buffer(generate_frames):
    frames = generate_frames(8)

    def reuse_buffer():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    assert np.array_equal(list(tvl1.stream(reuse_buffer(), threads=2)), tvl1.flow(frames))


@pytest.mark.parametrize(("threads", "max_frames_read"), [(1, 2), (2, 6)])
def test_stream_read_ahead_is_bounded(threads, max_frames_read):
    counter = itertools.count()
    next(tvl1.stream((BLACK_FRAMES[0] for _ in counter), threads=threads))
    assert next(counter) <= max_frames_read


def test_stream_memory_is_independent_of_frame_count(generate_frames):
    frames = generate_frames(2)
    tvl1.flow(frames)

    def measure_peak_memory(frame_count):
        tracemalloc.start()
        for _ in tvl1.stream((frames[i % 2] for i in range(frame_count)), "fast", threads=2):
            pass
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(400) < 1.5 * measure_peak_memory(40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames": BLACK_FRAMES[0]}, r"shape \(T, H, W\)"),
        ({"frames": np.zeros((2, 8, 8, 3), np.uint8)}, "tvl1.gray"),
        ({"frames": BLACK_FRAMES / 255}, "uint8.*float64"),
        ({"frames": BLACK_FRAMES[:, :0]}, "1 to 8192"),
        ({"frames": np.zeros((2, 1, 8193), np.uint8)}, "1 to 8192"),
        ({"preset": "best"}, "default, fast, opencv"),
        ({"preset": {"warps": 1}}, "tvl1.Options"),
        ({"preset": tvl1.Options().model_copy(update={"scale_step": 2})}, "scale_step"),
        ({"threads": 0}, "threads"),
        ({"threads": 1.5}, "threads"),
        ({"device": "tpu"}, "'cpu' or 'cuda'"),
    ],
)
def test_flow_describes_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        tvl1.flow(**{"frames": BLACK_FRAMES} | arguments)


def test_stream_reports_index_of_invalid_frame():
    with pytest.raises(ValueError, match=r"frame 2 has shape \(8, 7\)"):
        list(tvl1.stream([*BLACK_FRAMES, BLACK_FRAMES[0, :, :7]]))
    with pytest.raises(ValueError, match=r"frame 0 .*tvl1\.gray"):
        list(tvl1.stream([np.zeros((8, 8, 3), np.uint8)]))


@pytest.mark.parametrize(
    "overrides",
    [{"warp": 3}, {"warps": (2, 0)}, {"warps": ()}, {"tau": 0.5}, {"theta": float("nan")}],
)
def test_options_reject_invalid_values(overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        tvl1.Options(**overrides)


def test_still_threshold_requires_coupled_method():
    with pytest.raises(ValueError, match="still_threshold requires method 'coupled'"):
        tvl1.Options(method="opencv", still_threshold=2)


def test_scalar_count_applies_to_all_levels():
    assert tvl1.Options(warps=3, iterations="8") == tvl1.Options(warps=[3], iterations=[8])
