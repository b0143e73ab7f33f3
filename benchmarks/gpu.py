"""Compare the networks on a GPU with the CPU, and time a GPU worker from video files to tubes.

python benchmarks/gpu.py agreement VIDEOS [--model jhmdb]
python benchmarks/gpu.py throughput VIDEOS [--model jhmdb] [--frames 40000] [--set KEY=VALUE]
python benchmarks/gpu.py shapes > shapes.json

VIDEOS is a directory of .avi or .mp4 files. Whatever the detectors find is replaced by three
people, so that the work does not depend on the weights. With `--random-weights shapes.json` the
backbones are random, and nothing is downloaded. `--model paper` is that preset, untrained.
Neither Prefect nor Dask is imported. Without a GPU, the CPU takes its place.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial, partialmethod
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tubeflow.networks.backbones.runtime import Backbone
from tubeflow.networks.backbones.weight_files import (
    DETR_WEIGHTS,
    XCLIP_WEIGHTS,
    fetch_backbone_files,
)
from tubeflow.networks.batch_executor import BatchStatistics
from tubeflow.networks.classification.full_frame_clips import ChainEnsemble
from tubeflow.networks.classification.full_frame_streams import build_full_frame_chain
from tubeflow.networks.loading.model_card import ModelCard
from tubeflow.networks.loading.model_loader import get_default_device, load_model, save_model
from tubeflow.networks.loading.weights import save_weights
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.segmentation.fastnet import FastNet
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.video import Source, probe_video
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.inference.network_server import NetworkServer, connect_components
from tubeflow.tasks.inference.pipeline import score_video
from tubeflow.tasks.stages.concurrent_stage import (
    VIDEO_POOL,
    ConcurrentVideoStage,
    plan_concurrency,
)
from tubeflow.tasks.stages.context import StageContext, StageFailure, VideoJob, WorkerContext
from tubeflow.tasks.stages.detection import detect_tubes

#: The injected people, as fractions of the image.
PERSON_BOXES = np.array([[0.08, 0.2, 0.3, 0.9], [0.4, 0.1, 0.62, 0.85], [0.7, 0.25, 0.9, 0.95]])


def list_weight_shapes() -> dict[str, dict[str, list[int]]]:
    shapes = {}
    for name, path in fetch_backbone_files([DETR_WEIGHTS, XCLIP_WEIGHTS]).items():
        with safe_open(path, "pt") as file:
            keys = file.keys()
            shapes[name] = {key: file.get_slice(key).get_shape() for key in keys}
    return shapes


def write_random_backbones(shapes_path: Path, directory: Path) -> dict[str, Path]:
    """Write checkpoints whose layers preserve the variance of their inputs."""

    def draw_tensor(key: str, shape: list[int]) -> torch.Tensor:
        if len(shape) > 1:
            return torch.randn(shape) / (1 if "query" in key else np.sqrt(np.prod(shape[1:])))
        return 0.02 * torch.randn(shape) + key.endswith(("weight", "running_var"))

    paths = {}
    for name, shapes in json.loads(shapes_path.read_text()).items():
        paths[name] = directory / name.replace("/", "-")
        keys = [key for key in shapes if not key.startswith(("text_model", "prompts", "mit"))]
        save_file({key: draw_tensor(key, shapes[key]) for key in keys}, paths[name])
    return paths


def write_untrained_paper_model(directory: Path) -> Path:
    options = NetworkOptions(net="c3d")
    card = ModelCard(
        directory=directory / "paper", name="paper", labels=tuple("abcdefgh"), network=options,
        training={}, trained_on={},
    )  # fmt: skip
    chain = build_full_frame_chain(len(card.labels), options)
    save_weights(FastNet(options), directory / "fastnet")
    save_model(card, directory / "fastnet", ChainEnsemble([chain], options))
    return card.directory


def inject_people(name: str, outputs: list) -> list:
    for output in outputs if name == "key frames" else ():
        boxes = PERSON_BOXES * np.tile(output.parts.shape[::-1], 2)
        if people := output.person_boxes:
            people.scores[:] = 0
            people.boxes[:3], people.scores[:3] = boxes, 0.99
        else:
            output.parts[:] = 0
            for left, top, right, bottom in boxes.astype(int):
                rows = np.linspace(1, 6.99, bottom - top)
                output.parts[top:bottom, left:right] = rows[:, None]
    return outputs


def flatten_outputs(name: str, value):
    """Yield each array of a network's output, with its field's name."""
    if isinstance(value, tuple):
        for field_name, item in value._asdict().items():
            yield from flatten_outputs(f"{name}.{field_name}", item)
    elif value is not None:
        yield name, value


def measure_agreement(context: StageContext, jobs: list[VideoJob]) -> None:
    """Give the same inputs to the GPU and to float32 on the CPU, throughout the pipeline."""
    model, settings = context.run_config.model, context.run_config.settings
    gpu_server = NetworkServer(load_model(model, get_default_device(), context.backbone_paths))
    with patch.object(Backbone, "__init__", partialmethod(Backbone.__init__, exact=True)):
        cpu_server = NetworkServer(load_model(model, "cpu", context.backbone_paths))
        getattr(cpu_server.components.image_encoder, "_backbone", None)
    pairs = defaultdict(list)

    def compare_servers(name, key, inputs):
        expected, actual = (x.handle_request(name, key, inputs) for x in (cpu_server, gpu_server))
        for outputs in zip(expected, actual, strict=True):
            fields = (flatten_outputs(name, output) for output in outputs)
            for (field_name, first), (_, second) in zip(*fields, strict=True):
                pairs[field_name].append(np.stack([first.ravel(), second.ravel()]))
        return inject_people(name, expected)

    components = connect_components(cpu_server.components, compare_servers, gpu_server.solves_flow)
    for job in jobs:
        score_video(job.source, components, settings)
    for name, arrays in pairs.items():
        expected, actual = np.hstack(arrays)
        if expected.dtype == np.uint8:
            result = f"{np.mean(expected == actual):.3%} of the values are equal"
        else:
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            result = f"relative error {error:.1e}"
        print(f"{name} ({len(arrays)} inputs): {result}")


def detect_with_cpu_times(context: StageContext, job: VideoJob, worker: WorkerContext):
    """Run `detect_tubes` in a child process, with stage times that exclude waiting."""
    time.perf_counter = time.thread_time
    return detect_tubes(context, job, worker)


def measure_throughput(
    context: StageContext, jobs: list[VideoJob], worker: WorkerContext, frame_count: int
) -> None:
    # A child process imports the function by name, which `__main__` does not allow.
    run_job = importlib.import_module(Path(__file__).stem).detect_with_cpu_times
    server = VIDEO_POOL.get_server(context, worker)
    server.handle_request = lambda name, *arguments: inject_people(
        name, NetworkServer.handle_request(server, name, *arguments)
    )

    def run_shard(shard_frame_count: int) -> list:
        job_count = max(round(shard_frame_count / np.mean([x.frame_count for x in jobs])), 2)
        shard = [  # Distinct fingerprints, so that no cue is reused.
            VideoJob(
                x.source, VideoRecord(x.source.video, fingerprint=os.urandom(16).hex()), x.info
            )
            for x in islice(cycle(jobs), job_count)
        ]
        outputs = ConcurrentVideoStage(partial(run_job, context), context).run_jobs(shard, worker)
        for output in outputs:
            if isinstance(output, StageFailure):
                sys.exit(output.traceback or output.message)
        return outputs

    def measure_cpu_seconds() -> np.ndarray:
        children = psutil.Process().children()
        return np.array([time.process_time(), sum(sum(x.cpu_times()[:2]) for x in children)])

    start_time = time.perf_counter()
    run_shard(frame_count // 4)
    print(f"Start-up and {frame_count // 4} frames: {time.perf_counter() - start_time:.1f} s")
    for queue in server.queues.values():
        queue.statistics = BatchStatistics()
    query = [
        "nvidia-smi",
        "--query-gpu=utilization.gpu,memory.used",
        "--format=csv,noheader,nounits",
    ]
    has_gpu = torch.cuda.is_available()
    monitor = has_gpu and subprocess.Popen([*query, "-lms", "200"], stdout=subprocess.PIPE)
    start_time, start_cpu_seconds = time.perf_counter(), measure_cpu_seconds()
    outputs = run_shard(frame_count)
    seconds = time.perf_counter() - start_time
    frame_count = sum(output.result.record.frames for output in outputs)
    server_ms, children_ms = 1000 * (measure_cpu_seconds() - start_cpu_seconds) / frame_count
    process_count, thread_count = plan_concurrency(jobs, worker)
    box_count = sum(len(output.result.detections) for output in outputs)
    print(
        f"{len(outputs)} videos, at most {process_count} x {thread_count} at a time, "
        f"{box_count / frame_count:.1f} people a frame, GPU flow: {server.solves_flow}\n"
        f"{frame_count} frames in {seconds:.1f} s: {frame_count / seconds:.0f} frames a second\n"
        f"CPU ms a frame: {server_ms:.2f} in the worker, {children_ms:.2f} in its children"
    )
    stage_seconds = Counter()
    for output in outputs:
        stage_seconds.update(output.stage_seconds)
    print("  " + ", ".join(f"{k} {1000 * x / frame_count:.2f}" for k, x in stage_seconds.items()))
    for name, queue in server.queues.items():
        statistics = queue.statistics
        print(
            f"{name}: mean batch {statistics.input_count / max(statistics.batch_count, 1):.1f}, "
            f"{statistics.input_count / frame_count:.2f} inputs a frame, "
            f"running {statistics.seconds / seconds:.0%} of the time"
        )
    if monitor:
        monitor.terminate()
        samples = np.loadtxt(monitor.communicate()[0].splitlines(), delimiter=",", ndmin=2)
        print(f"GPU utilisation {samples[:, 0].mean():.0f}%, {samples[:, 1].max():.0f} MiB")
    resident_bytes = sum(x.memory_full_info().pss for x in psutil.Process().children())
    print(f"Memory of the children: {resident_bytes / 2**30:.1f} GiB")
    VIDEO_POOL.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["agreement", "throughput", "shapes"])
    parser.add_argument("videos", type=Path, nargs="?")
    parser.add_argument("--model", default="jhmdb")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--random-weights", type=Path, metavar="SHAPES")
    parser.add_argument("--frames", type=int, default=40_000, help="videos repeat to reach this")
    parser.add_argument("--clips", type=int, default=2, help="the videos for `agreement`")
    parser.add_argument("--cores", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--one-video", action="store_true", help="one video at a time")
    args = parser.parse_args()
    if args.command == "shapes":
        print(json.dumps(list_weight_shapes()))
        return
    paths = sorted(x for x in args.videos.rglob("*") if x.suffix in (".avi", ".mp4"))
    jobs = [VideoJob(Source(x.stem, x), VideoRecord(x.stem), probe_video(x)) for x in paths]
    torch.manual_seed(0)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", args.model)
    with tempfile.TemporaryDirectory() as name:
        directory, model, backbones = Path(name), args.model, {}
        if model == "paper":
            model = write_untrained_paper_model(directory)
        elif args.random_weights:
            backbones = write_random_backbones(args.random_weights, directory)
        (directory / "cues").mkdir()
        context = StageContext(RunConfig.load_for_model(model, args.set), directory, backbones)
        if args.command == "agreement":
            measure_agreement(context, jobs[: args.clips])
        else:
            memory_bytes = 0 if args.one_video else psutil.virtual_memory().total / 2
            worker = WorkerContext(args.cores, True, memory_bytes=memory_bytes)
            measure_throughput(context, jobs, worker, args.frames)


if __name__ == "__main__":
    main()
