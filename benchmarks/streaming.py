"""Measure the delay of `tubeflow stream` from a frame to the first event that covers it.

python benchmarks/streaming.py VIDEO                  # media time: the look-ahead alone
python benchmarks/streaming.py VIDEO --wall-clock     # a loopback stream; needs an idle machine
python benchmarks/streaming.py VIDEO --duration 3600  # memory over an hour of the looped video
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import av
import numpy as np

from tubeflow.storage.video import Frame, VideoInfo, probe_video, read_frames

#: Events, each with the time at which it was emitted.
type TimedEvents = list[tuple[float, dict[str, Any]]]


def loop_frames(path: Path, info: VideoInfo, duration_s: float | None) -> Iterator[Frame]:
    """Yield the video once, or repeatedly for `duration_s`, at a constant rate."""
    frames = read_frames(path)
    if duration_s:
        repeated = chain.from_iterable(map(read_frames, repeat(path)))
        frames = islice(repeated, round(duration_s * info.fps))
    for index, frame in enumerate(frames):
        yield replace(frame, index=index, start_s=index / info.fps, stop_s=(index + 1) / info.fps)


def run_in_media_time(
    frames: Iterator[Frame], info: VideoInfo, model: str | None
) -> tuple[list[float], TimedEvents]:
    """Return each frame's arrival time and the events, on a clock that only reading advances."""
    import torch

    from tubeflow.tasks.config.run_config import RunConfig
    from tubeflow.tasks.inference.streaming import ScoredInterval, StreamScorer
    from tubeflow.tasks.inference.tube_events import TubeEventLinker
    from tubeflow.tasks.stages.context import StageContext, WorkerContext, load_worker_model

    config = RunConfig.load_for_model(model, [])
    worker = WorkerContext(torch.get_num_threads(), has_gpu=True)
    components = load_worker_model(StageContext(config), worker)
    scorer = StreamScorer(components, config.settings, config.labels)
    scorer.warm_up()
    linker = TubeEventLinker(config.labels.all_labels, info.fps, config.settings.link)
    arrival_times_s: list[float] = []

    def record_frame(frame: Frame) -> Frame:
        arrival_times_s.append(frame.start_s)
        if frame.index % round(300 * info.fps) == round(60 * info.fps):
            print(f"Peak memory after {frame.start_s / 60:.0f} min: {measure_peak_mb():.0f} MB")
        return frame

    # The events go to a file, so that they do not count as the pipeline's memory.
    with tempfile.TemporaryFile("w+") as file:

        def record_interval(scored: ScoredInterval) -> None:
            for event in linker.link_interval(scored):
                print(json.dumps([arrival_times_s[-1], event.to_dict()]), file=file)

        start_cpu_s = time.process_time()
        scorer.score_frames(map(record_frame, frames), info, record_interval)
        cpu_ratio = (time.process_time() - start_cpu_s) * info.fps / len(arrival_times_s)
        print(f"CPU seconds per second of video: {cpu_ratio:.2f}")
        print(f"Peak memory at the end: {measure_peak_mb():.0f} MB")
        file.seek(0)
        return arrival_times_s, [tuple(json.loads(line)) for line in file]


def measure_peak_mb() -> float:
    """Return this process's peak resident memory on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def encode_chunks(frames: Iterator[Frame], info: VideoInfo) -> list[bytes]:
    """Return an MPEG transport stream of H.264 without reordering, in one chunk per frame."""
    size = info.width // 2 * 2, info.height // 2 * 2
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "stream.ts"
        with av.open(path, "w") as output:
            options = {"preset": "veryfast", "tune": "zerolatency", "crf": "18"}
            stream = output.add_stream("libx264", round(info.fps), options=options)
            stream.cctx.width, stream.cctx.height = size
            for frame in frames:
                output.mux(stream.encode(av.VideoFrame.from_ndarray(frame.to_rgb(size), "rgb24")))
            output.mux(stream.encode())
        with av.open(path) as container:
            offsets = [packet.pos for packet in container.demux() if packet.size][1:]
        return [part.tobytes() for part in np.split(np.fromfile(path, np.uint8), offsets)]


def run_in_wall_clock_time(
    frames: Iterator[Frame], info: VideoInfo, model: str | None
) -> tuple[list[float], TimedEvents]:
    """Serve the frames in real time to the command. Return their send times, and its events."""
    chunks = encode_chunks(frames, info)
    send_times_s: list[float] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            length = sum(map(len, chunks))
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Length: {length}\r\n\r\n".encode())
            start_s = time.monotonic()
            send_times_s[:] = [start_s + index / round(info.fps) for index in range(len(chunks))]
            with suppress(ConnectionError):
                for send_time_s, chunk in zip(send_times_s, chunks, strict=True):
                    time.sleep(max(send_time_s - time.monotonic(), 0))
                    self.wfile.write(chunk)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        command = [sys.executable, "-m", "tubeflow", "stream", url]
        command += ["--model", model] if model else []
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            events = [(time.monotonic(), json.loads(line)) for line in process.stdout or ()]
        server.shutdown()
    if process.returncode:
        sys.exit(process.returncode)
    return send_times_s, events


def print_delays(arrival_times_s: list[float], events: TimedEvents) -> None:
    """Print the delays of all frames of all tubes, and those of the tubes' first frames alone."""
    delays_s: dict[str, list[float]] = defaultdict(list)
    next_frames, actors_by_frame = {}, defaultdict(set)
    for time_s, event in events:
        tube_id, stop_frame = event["tube_id"], event.get("stop_frame", event["frame"] + 1)
        if event["event"] == "start":
            next_frames[tube_id] = event["start_frame"]
            delays_s["first frame"].append(time_s - arrival_times_s[event["start_frame"]])
        for frame in range(next_frames[tube_id], stop_frame):
            delays_s["every frame"].append(time_s - arrival_times_s[frame])
            actors_by_frame[frame].add(event["actor_id"])
        next_frames[tube_id] = stop_frame
    print(f"At most {max(map(len, actors_by_frame.values()), default=0)} people with a tube")
    for name, values in delays_s.items():
        median, percentile = np.percentile(values, (50, 95))
        print(f"{name}: median {median:.2f} s, 95th percentile {percentile:.2f} s, n={len(values)}")


def main() -> None:
    """Run one measurement."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--wall-clock", action="store_true")
    parser.add_argument("--duration", type=float, help="Loop the video for this many seconds.")
    arguments = parser.parse_args()
    info = probe_video(arguments.video)
    print(f"{info.width}x{info.height} at {info.fps:.1f} frames a second")
    run_pipeline = run_in_wall_clock_time if arguments.wall_clock else run_in_media_time
    frames = loop_frames(arguments.video, info, arguments.duration)
    print_delays(*run_pipeline(frames, info, arguments.model))


if __name__ == "__main__":
    main()
