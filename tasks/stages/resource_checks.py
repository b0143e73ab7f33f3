"""The prerequisites of a run, checked before any video is processed: backbones and disk space."""

import math
from collections.abc import Iterable
from pathlib import Path

from rich.filesize import decimal

from tubeflow.errors import DiskFullError
from tubeflow.networks.backbones.weight_files import fetch_backbone_files
from tubeflow.networks.loading.model_card import ModelCard
from tubeflow.networks.options import NetworkOptions
from tubeflow.storage.atomic_write import copy_file_atomically
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store import Store
from tubeflow.storage.store.cue_files import find_newest_cue
from tubeflow.storage.store.paths import BACKBONES_DIRECTORY_NAME, get_training_directory
from tubeflow.tasks.preprocessing.frame_sampling import SHORT_SIDE, SamplingGrid
from tubeflow.tasks.stages.context import VideoJob

#: Compressed flow and part maps together, on video with much motion.
CUE_BYTES_PER_PIXEL = 0.6
#: Features of key frames and clips, averaged over all of a video's frames.
FEATURE_BYTES_PER_PIXEL = 2.5


def fetch_backbones(names: Iterable[str], store_root: Location | None) -> dict[str, Location]:
    """Return the location of each backbone file by name, downloading those that are missing.

    Args:
        names: The backbone files that the run needs.
        store_root: If given, the files are copied below it for external workers.

    Raises:
        ModelError: A file cannot be downloaded.
    """
    locations: dict[str, Location] = {}
    for name, path in fetch_backbone_files(names).items():
        file_name = f"{Path(name).parent}-{path.stat().st_size}{Path(name).suffix}"
        locations[name] = store_root / BACKBONES_DIRECTORY_NAME / file_name if store_root else path
        if not locations[name].exists():
            copy_file_atomically(path, locations[name])
    return locations


def upload_model(card: ModelCard, store_root: Location) -> Location:
    """Copy a model's files into a store for external workers, and return their directory."""
    directory = store_root / ".models" / card.digest
    for path in card.directory.iterdir():
        if path.is_file() and not (directory / path.name).exists():
            copy_file_atomically(path, directory / path.name)
    return directory


def check_disk_space_for_cues(
    store: Store, jobs: Iterable[VideoJob], short_side: int = SHORT_SIDE
) -> None:
    """Raise DiskFullError if the uncached cues of `jobs`, at `short_side` pixels, would not fit."""
    sizes = [(job, round(_count_pixels(job, short_side) * CUE_BYTES_PER_PIXEL)) for job in jobs]
    free_bytes = store.get_free_bytes()
    if sum(size for _, size in sizes) < free_bytes:
        return  # skips the search for cached cues
    required_bytes = sum(
        size
        for job, size in sizes
        if not find_newest_cue(store.cues_directory, job.record.fingerprint, "flow")
    )
    if required_bytes >= free_bytes:
        raise DiskFullError(
            f"Flow and part maps need about {decimal(required_bytes)}, and {store.root} has "
            f"{decimal(free_bytes)} free. Free disk space, or pass a smaller --size."
        )


def check_disk_space_for_features(store: Store, jobs: Iterable[VideoJob]) -> None:
    """Raise DiskFullError if the uncached training features of `jobs` would not fit."""
    uncached_jobs = _filter_uncached_jobs(store, "keys", jobs)
    pixel_count = sum(_count_pixels(job, SHORT_SIDE) for job in uncached_jobs)
    _check_disk_space_for_training(store, round(pixel_count * FEATURE_BYTES_PER_PIXEL))


def check_disk_space_for_frame_stacks(
    store: Store, jobs: Iterable[VideoJob], options: NetworkOptions
) -> None:
    """Raise DiskFullError if the uncached frame stacks of `jobs` would not fit."""
    frame_count = sum(
        job.frame_count // SamplingGrid.from_video_info(job.info).step
        for job in _filter_uncached_jobs(store, "reel", jobs)
        if job.info
    )
    _check_disk_space_for_training(store, frame_count * math.prod(options.frame_stack_shape))


def _filter_uncached_jobs(store: Store, kind: str, jobs: Iterable[VideoJob]) -> list[VideoJob]:
    """Select the jobs without a training cache file named FINGERPRINT-KIND-*."""
    cache_paths = get_training_directory(store.local_directory).glob(f"*-{kind}-*")
    cached_fingerprints = {path.name.partition("-")[0] for path in cache_paths}
    return [job for job in jobs if job.record.fingerprint not in cached_fingerprints]


def _check_disk_space_for_training(store: Store, required_bytes: int) -> None:
    if required_bytes >= (free_bytes := store.get_free_bytes()):
        raise DiskFullError(
            f"The training cache needs about {decimal(required_bytes)}, and {store.root} has "
            f"{decimal(free_bytes)} free. Free disk space, or pass another --store."
        )


def _count_pixels(job: VideoJob, short_side: int) -> float:
    if not job.info:
        return 0
    grid = SamplingGrid.from_video_info(job.info, short_side)
    return job.frame_count / grid.step * grid.width * grid.height
