"""Time tvl1 on a GPU, transfers included, and print the table of docs/flow.md.

PYTHONPATH=. python benchmarks/flow_gpu.py [--preset NAME]

The frames are a generated texture with smooth motion. No data set is required.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

import tvl1

ROUND_COUNT = 3
CALLER_COUNT = 16
SHORT_VIDEO_PAIR_COUNT = 32
PAIR_COUNTS = {(320, 240): 4096, (1280, 720): 512}


def generate_frames(width: int, height: int, frame_count: int = 8) -> NDArray[np.uint8]:
    """Return a loop of a noise texture, displaced by up to 3 pixels per frame."""
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(height, width)), 2)
    texture = 128 + 40 * texture / texture.std()
    y, x = np.indices((height, width))
    frames = [
        ndimage.map_coordinates(
            texture,
            [y + 4 * np.sin(x / 40 + phase), x + 4 * np.cos(y / 30 + phase)],
            order=1,
            mode="mirror",
        )
        for phase in np.linspace(0, 2 * np.pi, frame_count, endpoint=False)
    ]
    return np.clip(frames, 0, 255).astype(np.uint8)


def measure_throughput(run: Callable[[], object], pair_count: int) -> str:
    """Return the median pairs per second and host CPU time per pair, after one warm-up round."""
    times = []
    for _ in range(ROUND_COUNT + 1):
        start = np.array([time.perf_counter(), time.process_time()])
        run()
        times.append([time.perf_counter(), time.process_time()] - start)
    wall_s, cpu_s = np.median(times[1:], axis=0)
    return f"{pair_count / wall_s:,.0f} ({1000 * cpu_s / pair_count:.2f} ms)"


def measure_size(width: int, height: int, pair_count: int, preset: str) -> dict[str, str]:
    frames = generate_frames(width, height)
    video = np.resize(frames, (pair_count + 1, height, width))

    def consume_stream(pair_count: int, quantized: bool = True, threads: int | None = None) -> None:
        images = islice(cycle(frames), pair_count + 1)
        for _ in tvl1.stream(images, preset, threads, device="cuda", quantized=quantized):
            pass

    def consume_short_streams() -> None:
        pair_counts = [SHORT_VIDEO_PAIR_COUNT] * (pair_count // SHORT_VIDEO_PAIR_COUNT)
        with ThreadPoolExecutor(CALLER_COUNT) as pool:
            list(pool.map(consume_stream, pair_counts))

    runs: dict[str, Callable[[], object]] = {
        "`flow`": partial(tvl1.flow, video, preset, device="cuda"),
        "`stream`": partial(consume_stream, pair_count, quantized=False),
        "`stream`, quantized": partial(consume_stream, pair_count),
        "The same with `threads=1`": partial(consume_stream, pair_count, threads=1),
        f"{CALLER_COUNT} callers with {SHORT_VIDEO_PAIR_COUNT} pairs per video, quantized": (
            consume_short_streams
        ),
    }
    return {name: measure_throughput(run, pair_count) for name, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=list(tvl1.PRESETS), default="default")
    preset = parser.parse_args().preset
    start = time.perf_counter()
    tvl1.flow(generate_frames(32, 32), preset, device="cuda")
    print(f"First call, with compilation: {time.perf_counter() - start:.1f} s", flush=True)
    columns = [measure_size(*size, count, preset) for size, count in PAIR_COUNTS.items()]
    sizes = " | ".join(f"{width}x{height}" for width, height in PAIR_COUNTS)
    print(f"| Pairs per second (host CPU time per pair) | {sizes} |\n| --- | --- | --- |")
    for name in columns[0]:
        print("|", " | ".join([name, *(column[name] for column in columns)]), "|")


if __name__ == "__main__":
    main()
