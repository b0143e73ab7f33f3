"""Optical flow between consecutive frames, for an array or a stream of frames."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, islice
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tvl1.buffer_layout import MAX_FRAME_SIZE
from tvl1.options import PRESETS, Options

Device = Literal["cpu", "cuda"]
Frames = NDArray[np.uint8]
Flow = NDArray[np.float32]


def flow(
    frames: Frames,
    preset: str | Options = "default",
    threads: int | None = None,
    *,
    device: Device = "cpu",
) -> Flow:
    """Compute TV-L1 optical flow from each frame to the next.

    Args:
        frames: uint8 grayscale frames (T, H, W).
        preset: A key of `PRESETS`, or an `Options`.
        threads: The number of pairs solved concurrently; by default one per core. On a GPU, the
            number of concurrent batches. The result does not depend on it.
        device: Where to compute.

    Returns:
        float32 displacements (T - 1, H, W, 2) as x, y, in pixels. The point (x, y) of frame t is
        at (x, y) + flow[t, y, x] in frame t + 1.

    Raises:
        ValueError: If an argument is invalid or `device` is unavailable.
    """
    options = _resolve_options(preset, threads, device)
    frames = _validate_frames(frames, "frames", ("T", "H", "W"))
    frame_count, height, width = frames.shape
    output = np.empty((max(frame_count - 1, 0), height, width, 2), np.float32)
    solver = import_module(f"tvl1.{device}").Solver(height, width, options)
    batch_size = solver.batch_size
    batches = (
        (frames[i : i + batch_size + 1], output[i : i + batch_size])
        for i in range(0, len(output), batch_size)
    )
    deque(_solve_batches(batches, solver, threads), maxlen=0)
    return output


def stream(
    frames: Iterable[Frames],
    preset: str | Options = "default",
    threads: int | None = None,
    *,
    device: Device = "cpu",
    quantized: bool = False,
) -> Iterator[NDArray[Any]]:
    """Compute the same values as `flow`, lazily and in constant memory.

    Any number of threads may each iterate over a stream of their own.

    Args:
        frames: uint8 grayscale frames (H, W). Read-ahead is bounded, and zero with one CPU thread.
            Each frame is copied, so the source may reuse its buffer.
        preset: A key of `PRESETS`, or an `Options`.
        threads: The number of pairs solved concurrently; by default one per core. On a GPU, the
            number of concurrent batches. The result does not depend on it.
        device: Where to compute.
        quantized: Whether to apply `quantize_flow`. A GPU then transfers only the uint8 values.

    Returns:
        An iterator of displacements (H, W, 2), in order: float32, or uint8 if `quantized`.

    Raises:
        ValueError: If an argument is invalid or `device` is unavailable; during iteration, if a
            frame is invalid.
    """
    options = _resolve_options(preset, threads, device)
    dtype = np.uint8 if quantized else np.float32

    def generate_flows() -> Iterator[NDArray[Any]]:
        validated_frames = _copy_validated_frames(frames)
        for first_frame in islice(validated_frames, 1):
            solver = import_module(f"tvl1.{device}").Solver(*first_frame.shape, options)
            batches = _iterate_batches(first_frame, validated_frames, solver.batch_size, dtype)
            yield from chain.from_iterable(_solve_batches(batches, solver, threads))

    return generate_flows()


def cuda_available() -> bool:
    """Return whether `device="cuda"` can run: a GPU and the `cuda` extra are present."""
    if not (find_spec("numba_cuda_mlir") or import_module("numba.core.config").ENABLE_CUDASIM):
        return False
    return import_module("tvl1.cuda_kernels").cuda.is_available()


def _resolve_options(preset: str | Options, threads: int | None, device: Device) -> Options:
    if threads is not None and not (isinstance(threads, Integral) and threads >= 1):
        raise ValueError(f"threads must be a positive integer or None, not {threads!r}")
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    if device == "cuda" and not cuda_available():
        raise ValueError("device='cuda' requires an NVIDIA GPU and tubeflow's `cuda` extra")
    if isinstance(preset, Options):
        # model_copy(update=...) skips validation, and the kernels check nothing.
        return Options.model_validate(dict(preset))
    if not isinstance(preset, str) or preset not in PRESETS:
        raise ValueError(f"preset must be {', '.join(PRESETS)} or a tvl1.Options, not {preset!r}")
    return PRESETS[preset]


def _validate_frames(frames: Frames, name: str, axes: tuple[str, ...]) -> Frames:
    frames = np.asarray(frames)
    if frames.ndim != len(axes):
        is_rgb = frames.ndim == len(axes) + 1 and frames.shape[-1] == 3
        hint = "; tvl1.gray converts RGB" if is_rgb else ""
        raise ValueError(f"{name} must have shape ({', '.join(axes)}), not {frames.shape}{hint}")
    if frames.dtype != np.uint8:
        raise ValueError(f"{name} must be uint8, from 0 to 255, not {frames.dtype}")
    height, width = frames.shape[-2:]
    if min(height, width) < 1 or max(height, width) > MAX_FRAME_SIZE:
        raise ValueError(
            f"{name} must be 1 to {MAX_FRAME_SIZE} pixels per side, not {width}x{height}"
        )
    return frames


def _copy_validated_frames(frames: Iterable[Frames]) -> Iterator[Frames]:
    shape = None
    for index, frame in enumerate(frames):
        frame = _validate_frames(frame, f"frame {index}", ("H", "W"))
        shape = shape or frame.shape
        if frame.shape != shape:
            raise ValueError(f"frame {index} has shape {frame.shape}, but frame 0 has {shape}")
        yield frame.copy()


def _iterate_batches(
    first_frame: Frames, remaining_frames: Iterator[Frames], batch_size: int, dtype: DTypeLike
) -> Iterator[tuple[Frames, NDArray[Any]]]:
    """Yield batches of up to `batch_size` pairs, each with its uninitialized output array."""
    while next_frames := list(islice(remaining_frames, batch_size)):
        yield (
            np.stack([first_frame, *next_frames]),
            np.empty((len(next_frames), *first_frame.shape, 2), dtype),
        )
        first_frame = next_frames[-1]


def _solve_batches(
    batches: Iterable[tuple[Frames, Flow]], solver: Any, threads: int | None
) -> Iterator[Flow]:
    """Compute and yield each batch's flow in order, with a bounded number of pending batches."""

    def solve_batch(batch: tuple[Frames, Flow]) -> Flow:
        frames, output = batch
        # A read-only or strided array has a different Numba type, and would trigger compilation.
        solver(np.require(frames, requirements=["C", "W"]), output.reshape(*output.shape[:2], -1))
        return output

    threads = threads or solver.default_threads
    if threads == 1:
        yield from map(solve_batch, batches)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Flow]] = deque()
        for batch in batches:
            pending.append(pool.submit(solve_batch, batch))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
