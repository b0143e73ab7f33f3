"""The CPU backend: each thread solves whole frame pairs, with the GIL released."""

import threading
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import config, njit
from numpy.typing import NDArray

from tvl1 import buffer_layout
from tvl1.images import quantize_flow
from tvl1.options import Options
from tvl1.solver import solve_coupled, solve_opencv

_CACHE_LINE_BYTES = 64


@cache
def _get_entry_points() -> dict[str, Any]:
    """Return each method's entry point, which is compiled on first call and cached on disk."""
    # Numba's cache key covers a function's file and closure, but not its callees.
    source_paths = sorted(Path(__file__).parent.glob("*.py"))
    source_checksum = zlib.crc32(b"".join(map(Path.read_bytes, source_paths)))

    def run_coupled(memory: Any, levels: Any, constants: Any, pair: Any, output: Any) -> int:
        solve_coupled(memory, levels, constants, pair, output)
        return source_checksum

    def run_opencv(memory: Any, levels: Any, constants: Any, pair: Any, output: Any) -> int:
        solve_opencv(memory, levels, constants, pair, output)
        return source_checksum

    compile_function = njit(nogil=True, cache=True, no_cfunc_wrapper=True, _nrt=False)  # type: ignore[call-overload]
    return {"coupled": compile_function(run_coupled), "opencv": compile_function(run_opencv)}


class Solver(threading.local):
    """Solves frame pairs of one size. Each calling thread has its own buffer."""

    batch_size = 1
    default_threads = config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

    def __init__(self, height: int, width: int, options: Options) -> None:
        self._layout = buffer_layout.compute_layout(height, width, options)
        self._solve_pair = _get_entry_points()[options.method]
        self._memory: buffer_layout.Memory | None = None

    def __call__(self, frames: NDArray[np.uint8], output: NDArray[Any]) -> None:
        """Write the flow of `frames` (2, H, W) to `output` (1, H, 2W): float32, or uint8."""
        if self._memory is None:
            memory = np.zeros(self._layout.buffer_length + _CACHE_LINE_BYTES, np.float32)
            self._memory = memory[-memory.ctypes.data % _CACHE_LINE_BYTES // memory.itemsize :]
        is_quantized = output.dtype == np.uint8
        flow = np.empty(output.shape, np.float32) if is_quantized else output
        self._solve_pair(self._memory, self._layout.levels, self._layout.constants, frames, flow[0])
        if is_quantized:
            output[:] = quantize_flow(flow)
