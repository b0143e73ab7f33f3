"""Where a backbone runs: in 8 bits on ONNX Runtime for a CPU, and in torch otherwise."""

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import torch
from torch import Tensor

from tubeflow.errors import ModelError
from tubeflow.networks.backbones.frozen_layers import STATISTICS_FILE, FrozenLayers
from tubeflow.networks.backbones.onnx_export import export_graph

logger = logging.getLogger(__name__)

#: Raise this when an exported computation changes, so that cached graphs are not used.
GRAPH_VERSION = 2
# Training changes every tensor, so samples identify a checkpoint without reading up to 800 MB.
_DIGEST_BLOCK_COUNT = 256

type GraphFunction = Callable[[Tensor], tuple[Tensor, ...]]


@dataclass(frozen=True)
class GraphSpec:
    """A method of `layers` from one tensor to a tuple of tensors, all with a batch axis first.

    Attributes:
        layers: The class that reads the checkpoint.
        method: The method's name.
        input_shape: The shape of an example input.
        input_dtype: The input's element type.
        dynamic_axes: The input's axes that may vary. Without axis 0, a batch runs row by row.
    """

    layers: type[FrozenLayers]
    method: str
    input_shape: tuple[int, ...]
    input_dtype: torch.dtype
    dynamic_axes: tuple[int, ...]


class Backbone:
    """A checkpoint's graphs, ready to run.

    Args:
        path: The safetensors checkpoint.
        device: Where to run.
        exact: Use float32 torch on a CPU too.

    Attributes:
        digest: Identifies the weights and the precision.
    """

    def __init__(self, path: Path, device: torch.device, exact: bool = False) -> None:
        self.device, self._path = device, path
        self._quantized = device.type == "cpu" and not exact
        self._layers: FrozenLayers | None = None
        self._functions: dict[GraphSpec, GraphFunction] = {}
        size = path.stat().st_size
        digest = hashlib.sha256(repr((size, device.type, exact, GRAPH_VERSION)).encode())
        with path.open("rb") as file:
            for block in range(_DIGEST_BLOCK_COUNT):
                digest.update(os.pread(file.fileno(), 4096, block * size // _DIGEST_BLOCK_COUNT))
        digest.update(STATISTICS_FILE.read_bytes())
        self.digest = digest.hexdigest()[:16]

    def run_graph(self, spec: GraphSpec, x: Tensor) -> tuple[Tensor, ...]:
        """Run a graph on a batch. Its first use on a machine exports it, in about 20 s."""
        if spec not in self._functions:
            if self._quantized:
                self._functions[spec] = _load_session(spec, self._export_once(spec))
            else:
                self._layers = self._layers or spec.layers(self._path, self.device)
                self._functions[spec] = getattr(self._layers, spec.method)
        return self._functions[spec](x)

    def _export_once(self, spec: GraphSpec) -> Path:
        path = platformdirs.user_cache_path("tubeflow") / f"{spec.method}-{self.digest}.onnx"
        if path.exists():
            return path
        try:
            with filelock.FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    logger.info("Preparing %s for this machine, once.", path)
                    layers = spec.layers(self._path, self.device, quantized=True)
                    example = torch.zeros(spec.input_shape, dtype=spec.input_dtype)
                    partial_path = path.with_suffix(".partial")
                    function = getattr(layers, spec.method)
                    export_graph(function, example, spec.dynamic_axes, partial_path)
                    partial_path.replace(path)
        except OSError as error:
            raise ModelError(
                f"Cannot write {path}: {error}. Set XDG_CACHE_HOME to a writable directory."
            ) from error
        return path


def _load_session(spec: GraphSpec, path: Path) -> GraphFunction:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import; the default is to send
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Between calls, spinning threads would take the cores from torch and from the optical flow.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # it would keep a buffer for each image size
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run_session(x: Tensor) -> tuple[Tensor, ...]:
        batches = [x] if 0 in spec.dynamic_axes else x.split(1)
        outputs: list[Any] = [
            session.run(None, {"x": rows.contiguous().numpy()}) for rows in batches
        ]
        columns = [list(map(torch.from_numpy, column)) for column in zip(*outputs, strict=True)]
        return tuple(column[0] if len(column) == 1 else torch.cat(column) for column in columns)

    return run_session
