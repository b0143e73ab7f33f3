"""The NVIDIA GPU backend: batches, transfers, and buffers that all callers share."""

import math
import threading
import time
import warnings
from collections.abc import Callable
from functools import cache
from queue import LifoQueue
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tvl1 import buffer_layout
from tvl1.cuda_kernels import (
    BLOCK_SHAPE,
    IS_SIMULATED,
    SHARED_MEMORY_BYTES,
    compile_batch_kernel,
    cuda,
    quantize_batch,
)
from tvl1.options import Options

WORKSPACE_COUNT = 8
"""The maximum number of concurrent batches in a process. CUDA has 8 hardware queues by default."""
MAX_BATCH_PAIRS = 32
"""With `WORKSPACE_COUNT` batches, this gives every multiprocessor of an H100 a frame pair."""
MAX_MEMORY_FRACTION = 1 / 8
"""The fraction of GPU memory for the solver buffers of all workspaces."""
_POLL_INTERVAL_S = 0.001

# A batch has fewer blocks than the GPU has multiprocessors by design: several run concurrently.
warnings.filterwarnings("ignore", r"Grid size \d+ will likely", module="numba_cuda_mlir")

# Serializes compilation, and the simulator's launches. A launch on a GPU returns immediately.
_launch_lock = threading.Lock()


class _Workspace:
    """The CUDA stream and the buffers of one batch.

    Buffers are reused and never shrink, since freeing GPU memory synchronizes the whole device.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Any] = {}
        self.stream: Any = None

    def reserve_array(
        self, name: str, shape: tuple[int, ...], dtype: DTypeLike, allocate: Callable[..., Any]
    ) -> Any:
        """Return an uninitialized view of the buffer `name`, allocated by `allocate`."""
        key, size = f"{name} {np.dtype(dtype)}", math.prod(shape)
        if key not in self._buffers or self._buffers[key].size < size:
            self._buffers.pop(key, None)
            self._buffers[key] = allocate(size, dtype)
        return self._buffers[key][:size].reshape(shape)

    def wait_for_stream(self) -> None:
        """Wait for the queued work. `synchronize` alone would busy-wait on a CPU core."""
        if not IS_SIMULATED:
            event = cuda.event(timing=False)
            event.record(self.stream)
            while not event.query():
                time.sleep(_POLL_INTERVAL_S)
        self.stream.synchronize()


_idle_workspaces: LifoQueue[_Workspace] = LifoQueue()
for _ in range(WORKSPACE_COUNT):
    _idle_workspaces.put(_Workspace())


@cache
def _get_workspace_bytes() -> float:
    if IS_SIMULATED:
        return 2**30
    return cuda.current_context().get_memory_info().total * MAX_MEMORY_FRACTION / WORKSPACE_COUNT


class Solver:
    """Solves frames of one size. Thread-safe: each call borrows an idle workspace."""

    default_threads = WORKSPACE_COUNT

    def __init__(self, height: int, width: int, options: Options) -> None:
        self._layout = buffer_layout.compute_layout(height, width, options)
        self._method = options.method
        max_pair_count = int(_get_workspace_bytes() / (4 * self._layout.buffer_length))
        self.batch_size = max(1, min(MAX_BATCH_PAIRS, max_pair_count))

    def __call__(self, frames: NDArray[np.uint8], output: NDArray[Any]) -> None:
        """Write the flow of N + 1 frames to `output`, (N, H, 2W): float32, or quantized uint8."""
        workspace = _idle_workspaces.get()
        try:
            self._solve_batch(workspace, frames, output)
        finally:
            _idle_workspaces.put(workspace)

    def _solve_batch(
        self, workspace: _Workspace, frames: NDArray[np.uint8], output: NDArray[Any]
    ) -> None:
        stream = workspace.stream = workspace.stream or cuda.stream()

        def reserve_on_device(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
            return workspace.reserve_array(name, shape, dtype, cuda.device_array)

        def copy_to_device(name: str, array: NDArray[Any]) -> Any:
            device_array = reserve_on_device(name, array.shape, array.dtype)
            device_array.copy_to_device(array, stream)
            return device_array

        levels = copy_to_device("levels", self._layout.levels)
        device_frames = copy_to_device("frames", frames)
        memory = reserve_on_device("memory", (len(output), self._layout.buffer_length), np.float32)
        flow = reserve_on_device("flow", output.shape, np.float32)
        result = reserve_on_device("flow", output.shape, output.dtype)
        pinned = workspace.reserve_array("pinned", output.shape, output.dtype, cuda.pinned_array)
        launch = len(output), BLOCK_SHAPE, stream, SHARED_MEMORY_BYTES
        with _launch_lock:
            solve_batch = compile_batch_kernel(self._method)
            solve_batch[launch](memory, levels, self._layout.constants, device_frames, flow)
            if output.dtype == np.uint8:
                quantize_batch[launch](flow, result)
        result.copy_to_host(pinned, stream)
        workspace.wait_for_stream()
        output[:] = pinned
