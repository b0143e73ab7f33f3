"""Compute the tracks and embeddings of the video data sets, with the model `everyday`'s pipeline.

python benchmarks/everyday/video_features.py DATA CACHE [SOURCE...]

A stopped run resumes, and several can share one CACHE.
"""

import argparse
import configparser
import pickle
import re
import time
import zlib
from collections.abc import Iterator
from fractions import Fraction
from itertools import groupby, islice, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import av
import filelock
import torch
from PIL import Image

from tubeflow.networks.loading.model_loader import load_model
from tubeflow.storage.video import Numbering, Source, compute_fingerprint, probe_video, read_frames
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.inference.pipeline import score_video

TUNING_SEQUENCES = ("MOT17-02", "TUD-Campus", "KITTI-17", "KITTI-13", "MOT17-04")
TEST_SEQUENCES = ("MOT17-05", "MOT17-10", "ETH-Bahnhof")
#: The number of clips of each HMDB51 class. Each comes from another source video if it can.
HMDB_CLIP_COUNTS = {
    "fall_floor": 70, "sit": 60, "stand": 60, "walk": 70, "run": 70, "jump": 50, "wave": 50,
    "clap": 50, "drink": 45, "ride_bike": 30, "punch": 20, "smoke": 15, "pour": 10, "throw": 10,
    "shoot_gun": 10, "push": 10, "ride_horse": 8, "climb": 8,
}  # fmt: skip


class Clip(NamedTuple):
    """A video, or a range of its frames. Clips of one `group` stay in one fold."""

    name: str
    paths: Path | list[Path]
    group: str
    start: int = 0
    max_duration_s: float = 60
    #: The rate of a list of images.
    fps: float = 25


def list_mot(root: Path, names: tuple[str, ...] = TUNING_SEQUENCES) -> Iterator[Clip]:
    for name in names:
        parser = configparser.ConfigParser()
        parser.read(root / "mot" / name / "seqinfo.ini")
        images = sorted((root / "mot" / name / "img1").iterdir())
        duration_s = {"MOT17-04": 8, "KITTI-13": 14}.get(name, 600)
        yield Clip(name, images, name, 0, duration_s, parser.getint("Sequence", "frameRate"))


def list_urfall(root: Path) -> Iterator[Clip]:
    for path in sorted((root / "urfall").glob("*.mp4")):
        yield Clip(path.stem, path, path.stem.rpartition("-")[0])


def list_hmdb51(root: Path) -> Iterator[Clip]:
    columns = []
    for action, clip_count in HMDB_CLIP_COUNTS.items():
        paths = sorted(
            (root / "hmdb51" / action).iterdir(), key=lambda x: zlib.crc32(x.name.encode())
        )
        clips = [
            Clip(f"{action}/{path.stem}", path, get_hmdb_source(path.stem, action), 0, 3.2)
            for path in paths
            # Shots of a head alone show no posture, and few people bring such footage.
            if not re.search(f"_{action}_h_", path.stem) or action in ("drink", "smoke")
        ]
        groups = [[*group] for _, group in groupby(sorted(clips, key=hash_group), hash_group)]
        columns.append([x for row in zip_longest(*groups) for x in row if x][:clip_count])
    # In this order, a run that is stopped early has some clips of each class.
    ranked = [
        (index / len(column), clip) for column in columns for index, clip in enumerate(column)
    ]
    yield from (clip for _, clip in sorted(ranked, key=lambda entry: entry[0]))


def get_hmdb_source(stem: str, action: str) -> str:
    """Return the film or web video that an HMDB51 clip was cut from."""
    return re.sub(r"[\W\d_]", "", stem.rpartition(f"_{action}_")[0]).lower()


def hash_group(clip: Clip) -> int:
    return zlib.crc32(clip.group.encode())


def list_kth(root: Path) -> Iterator[Clip]:
    for line in (root / "kth" / "00sequences.txt").read_text().splitlines():
        if match := re.match(r"(person(\d+)_(walking|running)_d(\d))\s+frames\s+(\d+)-(\d+)", line):
            name, subject, action, scenario, start, stop = match.groups()
            path = root / "kth" / action / f"{name}_uncomp.avi"
            if path.exists() and (int(subject) + int(scenario)) % 4 == 0:
                yield Clip(
                    name, path, subject, int(start) - 1, min((int(stop) - int(start)) / 25, 3)
                )


def list_caviar(root: Path) -> Iterator[Clip]:
    for directory in sorted((root / "caviar").iterdir()):
        images = enumerate(sorted((directory / "frames").iterdir()))
        for _, run in groupby(images, lambda entry: int(entry[1].stem) - entry[0]):
            if len(paths := [path for _, path in run]) >= 40:
                yield Clip(f"{directory.name}/{paths[0].stem}", paths, directory.name, 0, 6)


def list_airtlab(root: Path) -> Iterator[Clip]:
    for kind, stride in ("non-violent", 2), ("violent", 4):
        for number in range(1, 116, stride):
            path = root / "airtlab" / kind / f"cam{1 + number // stride % 2}" / f"{number}.mp4"
            if path.exists():
                yield Clip(f"{kind}/{number}", path, f"{kind}/{number}", 0, 5)


def list_fights(root: Path) -> Iterator[Clip]:
    source = ""
    for line in (root / "surveillance-fights" / "videos.txt").read_text().splitlines():
        source = line if line.startswith("http") else source
        if (match := re.match(r"((no)?fi(\d+)):", line)) and int(match[3]) % 3 == 0:
            path = (
                root
                / "surveillance-fights"
                / ("noFight" if match[2] else "fight")
                / f"{match[1]}.mp4"
            )
            if path.exists():
                yield Clip(match[1], path, source, 0, 2.5)


def list_ucf_sports(root: Path) -> Iterator[Clip]:
    for action in "Walk-Front", "Run-Side":
        for path in sorted((root / "ucf-sports" / action).glob("*/*.avi")):
            if (path.parent / "gt").is_dir():
                yield Clip(f"{action}/{path.parent.name}", path, path.stem.partition("-")[0], 0, 3)


SOURCES = {
    "urfall": list_urfall, "mot": list_mot, "kth": list_kth, "hmdb51": list_hmdb51,
    "ucf-sports": list_ucf_sports, "caviar": list_caviar, "fights": list_fights,
    "airtlab": list_airtlab,
}  # fmt: skip


#: The shipped model has these clips of each source. The others are not used yet.
SELECTIONS = {
    "hmdb51": (0, 407), "fights": (0, 52), "airtlab": (0, 29), "caviar": (0, None, 2),
}  # fmt: skip


def list_clips(data: Path, source: str) -> Iterator[Clip]:
    return islice(SOURCES[source](data), *SELECTIONS.get(source, (None,)))


def write_clip(clip: Clip, path: Path, max_fps: float = 1000) -> None:
    """Write a clip's frames without loss, and drop frames to bring its rate near `max_fps`."""
    has_jpeg_files = isinstance(clip.paths, list)
    fps = clip.fps if has_jpeg_files else probe_video(clip.paths).fps
    step, stop = max(round(fps / max_fps), 1), clip.start + round(clip.max_duration_s * fps)
    frames = islice(
        clip.paths if has_jpeg_files else read_frames(clip.paths), clip.start, stop, step
    )
    with av.open(path, "w") as container:
        codec, pixel_format = ("mjpeg", "yuvj420p") if has_jpeg_files else ("rawvideo", "rgb24")
        stream = container.add_stream(codec, round(fps / step), pix_fmt=pixel_format)
        for index, frame in enumerate(frames):
            if not index:
                size = Image.open(frame).size if has_jpeg_files else frame.to_rgb().shape[1::-1]
                stream.cctx.width, stream.cctx.height = size
            packet = av.Packet(frame.read_bytes() if has_jpeg_files else frame.to_rgb().tobytes())
            packet.stream, packet.time_base = stream, Fraction(1, round(fps / step))
            packet.pts = packet.dts = index
            packet.is_keyframe = True
            container.mux(packet)


def get_cache_path(cache: Path, source: str, clip: Clip, max_fps: int | None = None) -> Path:
    return cache / (f"{source}@{max_fps}" if max_fps else source) / f"{clip.name}.pickle"


def compute_features(clip: Clip, model: str, max_fps: int | None) -> dict:
    """Return the clip's `tracks`, `embeddings`, `info`, `fingerprint` and CPU time."""
    components = load_model(model)
    settings = Settings.parse_overrides(components.card.settings)
    with TemporaryDirectory() as directory:
        if isinstance(clip.paths, list) or clip.start or max_fps:
            source = Source("clip", Path(directory, "clip.nut"))
            write_clip(clip, source.path, max_fps or 1000)
        else:
            frame_count = round(clip.max_duration_s * probe_video(clip.paths).fps)
            source = Source("clip", clip.paths, Numbering("decoded", frame_count))
        start_time = time.process_time()
        video = score_video(source, components, settings)
    return {
        "tracks": video.tracks, "embeddings": video.embeddings, "info": video.info,
        "cpu_s": time.process_time() - start_time,
        "fingerprint": None if isinstance(clip.paths, list) else compute_fingerprint(clip.paths),
    }  # fmt: skip


def cache_features(clip: Clip, path: Path, model: str, max_fps: int | None = None) -> None:
    """Compute a clip's features, unless `path` has them or another process is at it."""
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        with lock.acquire(timeout=0):
            if not path.exists():
                features = compute_features(clip, model, max_fps)
                path.with_suffix(".partial").write_bytes(pickle.dumps(features))
                path.with_suffix(".partial").replace(path)
                actor_count = len(set(features["tracks"].actor_ids))
                print(f"{path}: {actor_count} actors, {features['cpu_s']:.1f} s", flush=True)
    except filelock.Timeout:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("sources", nargs="*", default=list(SOURCES))
    parser.add_argument("--model", default="everyday", help="Any model of this architecture.")
    parser.add_argument("--fps", type=int, help="Drop frames to about this rate.")
    parser.add_argument("--stride", type=int, default=1, help="Take every so many clips.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for source in args.sources:
        for clip in islice(list_clips(args.data, source), 0, None, args.stride):
            path = get_cache_path(args.cache, source, clip, args.fps)
            cache_features(clip, path, args.model, args.fps)


if __name__ == "__main__":
    main()
