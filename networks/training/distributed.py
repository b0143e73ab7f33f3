"""Runs one training job in several local processes, one per GPU."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from tubeflow.errors import ConfigurationError
from tubeflow.networks.training.training_loop import StepCallback

type DistributedJob[Result] = Callable[[torch.device, StepCallback | None], Result]


def run_distributed[Result](
    job: DistributedJob[Result],
    process_count: int,
    device: torch.device,
    on_step: StepCallback | None,
) -> Result:
    """Run the picklable `job` in this process, as rank 0, and in `process_count - 1` children.

    Returns:
        The result of rank 0, which is also the only rank that calls `on_step`.

    Raises:
        ConfigurationError: `process_count` exceeds the GPU count.
    """
    if process_count == 1:
        return job(device, on_step)
    if device.type == "cuda" and process_count > (gpu_count := torch.cuda.device_count()):
        raise ConfigurationError(
            f"training.processes={process_count} exceeds the GPU count. Use at most {gpu_count}."
        )
    with tempfile.TemporaryDirectory(prefix="tubeflow-") as directory:
        arguments = (job, process_count, device.type, Path(directory, "rendezvous").as_uri())
        children = torch.multiprocessing.spawn(
            _run_child, arguments, process_count - 1, join=False, daemon=True
        )
        assert children
        try:
            result = _run_rank(0, *arguments, on_step)
            while not children.join():
                pass
            return result
        finally:
            for process in children.processes:
                process.kill()


def _run_child(
    index: int, job: DistributedJob, world_size: int, device_type: str, rendezvous_url: str
) -> None:
    _run_rank(index + 1, job, world_size, device_type, rendezvous_url, None)


def _run_rank[Result](
    rank: int,
    job: DistributedJob[Result],
    world_size: int,
    device_type: str,
    rendezvous_url: str,
    on_step: StepCallback | None,
) -> Result:
    # Both backends bind to an external interface by default.
    for backend in ("GLOO", "NCCL"):
        os.environ[f"{backend}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if is_cuda := device_type == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if is_cuda else "gloo"
    dist.init_process_group(backend, init_method=rendezvous_url, rank=rank, world_size=world_size)
    try:
        return job(torch.device(f"cuda:{rank}" if is_cuda else device_type), on_step)
    finally:
        dist.destroy_process_group()
