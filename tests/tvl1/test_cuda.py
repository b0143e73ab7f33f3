"""Compare the GPU kernel with the CPU: in Numba's simulator, and on a GPU if available."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tvl1
from tvl1 import buffer_layout

# The simulator is selected when Numba is imported, so it requires a subprocess.
SIMULATOR_SCRIPT = """
import pickle, sys, numpy, tvl1, tvl1.cuda
tvl1.cuda.MAX_BATCH_PAIRS = 2
sys.setswitchinterval(1e-4)  # The simulator busy-waits for this interval at each barrier.
function, frames, options = pickle.load(sys.stdin.buffer)
pickle.dump(numpy.array(list(function(frames, options, 1, device="cuda"))), sys.stdout.buffer)
"""

requires_gpu = pytest.mark.skipif(not tvl1.cuda_available(), reason="requires a GPU")


def run_in_simulator(function, frames, options):
    process = subprocess.run(
        [sys.executable, "-P", "-c", SIMULATOR_SCRIPT],
        input=pickle.dumps((function, frames, options)),
        stdout=subprocess.PIPE,
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        check=True,
    )
    return pickle.loads(process.stdout)


@pytest.mark.parametrize(
    ("function", "shape", "options"),
    [
        (tvl1.flow, (2, 33, 35), {"warps": (1, 2), "iterations": (2, 6)}),
        (
            tvl1.flow,
            (2, 20, 21),
            {"method": "opencv", "scale_step": 0.8, "warps": 1, "iterations": 3},
        ),
        (
            tvl1.flow,
            (2, 6, 7),
            {"method": "opencv", "warps": 2, "iterations": 90, "tolerance": 0.01},
        ),
        (tvl1.stream, (4, 5, 11), {"warps": 1, "iterations": 3}),
    ],
    ids=["pyramid", "opencv pyramid", "early stop", "batches"],
)
def test_simulated_gpu_matches_cpu(generate_frames, function, shape, options):
    frames, options = generate_frames(*shape, dx=0.6, dy=-0.4), tvl1.Options(**options)
    expected = tvl1.flow(frames, options)
    assert abs(expected).mean() > 0.1
    np.testing.assert_allclose(run_in_simulator(function, frames, options), expected, atol=1e-3)


def test_simulated_gpu_quantizes_like_the_cpu(generate_frames):
    frames, options = (
        generate_frames(4, 5, 11, dx=0.6, dy=-0.4),
        tvl1.Options(warps=1, iterations=3),
    )
    levels = run_in_simulator(partial(tvl1.stream, quantized=True), frames, options)
    assert levels.dtype == np.uint8 and len(np.unique(levels)) > 3
    assert np.array_equal(levels, tvl1.quantize_flow(tvl1.flow(frames, options)))


def test_simulated_gpu_skips_the_same_tiles_as_the_cpu(generate_frames):
    frames = generate_frames(2, 32, 40, dx=0.1, dy=0)
    frames[1, 20:] = generate_frames(2, 32, 40, dx=1, dy=0)[1, 20:]
    options = tvl1.Options(warps=1, iterations=2, still_threshold=3)
    expected = tvl1.flow(frames, options)
    assert abs(expected - tvl1.flow(frames, tvl1.Options(warps=1, iterations=2))).max() > 0.01
    np.testing.assert_allclose(run_in_simulator(tvl1.flow, frames, options), expected, atol=1e-3)


@pytest.mark.parametrize("method", ["coupled", "opencv"])
def test_kernel_compiles_for_h100_in_single_precision(method):
    pytest.importorskip("numba_cuda_mlir", reason="requires the cuda extra, but no GPU")
    from numba_cuda_mlir.numba_cuda.typing.typeof import typeof

    from tvl1.cuda_kernels import compile_batch_kernel, cuda

    levels, constants, _ = buffer_layout.compute_layout(8, 8, tvl1.Options())
    floats, frames = np.zeros((2, 2, 2), np.float32), np.zeros((2, 2, 2), np.uint8)
    signature = tuple(map(typeof, (floats[0], levels, constants, frames, floats)))
    ptx, _ = cuda.compile_ptx(compile_batch_kernel(method).py_func, signature, cc=(9, 0))
    assert "bar.sync" in ptx and ".f64" not in ptx


@requires_gpu
@pytest.mark.parametrize("preset", tvl1.PRESETS)
def test_real_gpu_matches_cpu(generate_frames, preset):
    frames = generate_frames(300, 75, 101)
    difference = tvl1.flow(frames, preset, device="cuda") - tvl1.flow(frames, preset)
    assert np.quantile(abs(difference), 0.99) < 0.01


@requires_gpu
def test_concurrent_gpu_streams_of_different_sizes_are_independent(generate_frames):
    videos = [generate_frames(2 + 3 * i, 20 + 7 * (i % 5), 90 - i) for i in range(24)]
    expected = [tvl1.flow(frames, threads=1, device="cuda") for frames in videos]

    def stream_video(index):
        return list(tvl1.stream(videos[index % 24], device="cuda", quantized=index % 5 > 0))

    with ThreadPoolExecutor(16) as pool:
        for index, result in enumerate(pool.map(stream_video, range(120))):
            flow = expected[index % 24]
            assert np.array_equal(result, tvl1.quantize_flow(flow) if index % 5 else flow)


@requires_gpu
def test_gpu_quantization_clips_large_motion(generate_frames):
    frames = generate_frames(2, 240, 320, dx=-18, dy=18)
    (levels,) = tvl1.stream(frames, device="cuda", quantized=True)
    assert (levels.min(), levels.max()) == (0, 255)
    assert np.array_equal(levels, tvl1.quantize_flow(tvl1.flow(frames, device="cuda")[0]))


@pytest.mark.skipif(tvl1.cuda_available(), reason="a GPU is available")
def test_cuda_device_without_gpu_raises_value_error():
    with pytest.raises(ValueError, match=r"NVIDIA GPU.*`cuda` extra"):
        tvl1.flow(np.zeros((2, 8, 8), np.uint8), device="cuda")
