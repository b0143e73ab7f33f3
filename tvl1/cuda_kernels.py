"""The GPU kernels: one launch per batch, in which each block solves one frame pair.

This module defines the primitives of `tvl1.kernel` and `tvl1.simd` for one pixel per thread, and
recompiles the CPU's kernels with them. Replacement is by name, so rename a primitive in both
modules together. With NUMBA_ENABLE_CUDASIM=1, the kernels run in Numba's simulator.
"""

import math
from functools import cache
from importlib import import_module
from types import FunctionType
from typing import Any

import numpy as np
from numba.extending import is_jitted

from tvl1 import iteration, kernel, median, sampling, solver, still_tiles
from tvl1.buffer_layout import Constants, Grid, Memory
from tvl1.images import FLOW_OFFSET, FLOW_SCALE
from tvl1.iteration import update_dual_row, update_primal_row
from tvl1.kernel import ZERO

IS_SIMULATED = bool(import_module("numba.core.config").ENABLE_CUDASIM)
cuda: Any = import_module("numba.cuda" if IS_SIMULATED else "numba_cuda_mlir.cuda")

# The simulator starts one Python thread per GPU thread.
BLOCK_SHAPE = (2, 2) if IS_SIMULATED else (32, 32)
BLOCK_SIZE = BLOCK_SHAPE[0] * BLOCK_SHAPE[1]
# A block's threads share 65,536 registers. The simulator rejects this option.
_JIT_OPTIONS = {} if IS_SIMULATED else {"max_registers": 65_536 // BLOCK_SIZE}
SHARED_MEMORY_BYTES = 4 * BLOCK_SIZE
_FLOAT32 = np.dtype(np.float32)
_SCALE, _ROUNDED_OFFSET, _MAX_LEVEL = np.array([FLOW_SCALE, FLOW_OFFSET + 0.5, 255], np.float32)

_DEVICE_FUNCTIONS: dict[str, Any] = {}


def register_device_function(function: Any) -> Any:
    """Register `function` for the GPU, replacing any CPU function of the same name."""
    _DEVICE_FUNCTIONS[function.__name__] = function
    return function


@register_device_function
def iterate_rows(count: int) -> range:
    return range(cuda.threadIdx.y, count, BLOCK_SHAPE[1])


@register_device_function
def iterate_columns(count: int) -> range:
    return range(cuda.threadIdx.x, count, BLOCK_SHAPE[0])


@register_device_function
def get_thread_index() -> int:
    return cuda.threadIdx.y * BLOCK_SHAPE[0] + cuda.threadIdx.x


@register_device_function
def sync_threads() -> None:
    cuda.syncthreads()


@register_device_function
def load_lanes(memory: Memory, index: int) -> np.float32:
    return memory[index]


@register_device_function
def store_lanes(memory: Memory, index: int, value: np.float32) -> None:
    memory[index] = value


@register_device_function
def gather_taps(
    memory: Memory, origin: int, pitch: int, y: np.float32, x: np.float32
) -> tuple[Any, ...]:
    index = origin + int(y) * pitch + int(x)
    return memory[index], memory[index + 1], memory[index + 2], memory[index + 3]


@register_device_function
def mask_lanes(count: int, value: np.float32) -> np.float32:
    return value if count > 0 else ZERO


@register_device_function
def floor(value: np.float32) -> np.float32:
    return np.float32(math.floor(value))


@register_device_function
def sqrt(value: np.float32) -> np.float32:
    return np.float32(math.sqrt(value))


@register_device_function
def sum_lanes(value: np.float32) -> np.float32:
    """Return the deterministic sum of `value` over the block, in every thread."""
    # Dynamic shared memory: numba-cuda-mlir cannot link a static array in a device function.
    partial_sums = cuda.shared.array(0, _FLOAT32)
    thread_index = get_thread_index()
    partial_sums[thread_index] = value
    stride = BLOCK_SIZE // 2
    while stride:
        sync_threads()
        if thread_index < stride:
            partial_sums[thread_index] += partial_sums[thread_index + stride]
        stride //= 2
    sync_threads()
    total = partial_sums[0]
    sync_threads()
    return total


@register_device_function
def sweep_rows(
    memory: Memory, grid: Grid, iteration_count: int, constants: Constants, is_coupled: bool
) -> Any:
    squared_update = ZERO
    for _ in range(iteration_count):
        for y in iterate_rows(grid.height):
            squared_update += update_primal_row(memory, grid, y, constants)
        sync_threads()
        for y in iterate_rows(grid.height):
            update_dual_row(memory, grid, y, constants.dual_step_size, is_coupled)
        sync_threads()
    return squared_update


@register_device_function
def clear_buffer(memory: Memory) -> None:
    for index in range(get_thread_index(), len(memory), BLOCK_SIZE):
        memory[index] = ZERO
    sync_threads()


def _register_grid_constructor() -> None:
    """Define `Grid(...)` for numba-cuda-mlir, which reads named tuples but cannot create them."""
    from numba_cuda_mlir import extending, types

    @extending.lower_builtin(Grid, types.VarArg(types.Any))
    def lower_grid(builder: Any, target: Any, arguments: Any, keywords: Any) -> None:
        builder.store_var(target, tuple(map(builder.load_var, arguments)))

    extending.refresh_registries()


@cache
def compile_device_functions() -> dict[str, Any]:
    """Return the device functions by name, with their callees bound to the GPU primitives."""
    if not IS_SIMULATED:
        _register_grid_constructor()
    namespace: dict[str, Any] = {}
    for module in kernel, still_tiles, sampling, median, iteration, solver:
        namespace |= vars(module)
    functions = {name: value.py_func for name, value in namespace.items() if is_jitted(value)}
    functions |= _DEVICE_FUNCTIONS | {"iterate_pixels": iterate_columns}
    namespace |= globals() | {"select_min": min, "select_max": max}
    namespace |= {"get_lane_columns": np.float32, "broadcast_value": np.float32}
    for name, function in functions.items():
        namespace[name] = cuda.jit(FunctionType(function.__code__, namespace), device=True)
    return namespace


@cache
def compile_batch_kernel(method: str) -> Any:
    """Return the kernel of `method`, to be launched with one block per frame pair."""
    functions = compile_device_functions()
    clear_buffer, solve_pair = functions["clear_buffer"], functions[f"solve_{method}"]

    def solve_batch(
        memory: Any, levels: Any, constants: Constants, frames: Any, output: Any
    ) -> None:
        pair_index = cuda.blockIdx.x
        clear_buffer(memory[pair_index])
        pair = frames[pair_index : pair_index + 2]
        solve_pair(memory[pair_index], levels, constants, pair, output[pair_index])

    # The simulator replaces `cuda` in a function's globals during a call. Sharing the kernel's
    # globals keeps one thread from restoring it while others are still in a device function.
    shared = FunctionType(solve_batch.__code__, functions, closure=solve_batch.__closure__)
    return cuda.jit(shared, **_JIT_OPTIONS)


@cuda.jit
def quantize_batch(flow: Any, output: Any) -> None:
    """Apply `tvl1.quantize_flow` to `flow`, (N, H, 2W). Launch it with one block per pair."""
    pair_index = cuda.blockIdx.x
    for y in range(cuda.threadIdx.y, flow.shape[1], BLOCK_SHAPE[1]):
        for x in range(cuda.threadIdx.x, flow.shape[2], BLOCK_SHAPE[0]):
            level = flow[pair_index, y, x] * _SCALE + _ROUNDED_OFFSET
            output[pair_index, y, x] = np.uint8(min(max(level, ZERO), _MAX_LEVEL))
