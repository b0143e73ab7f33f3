"""The worker functions of `extract`: HDF5 flow and part maps, or JPEGs in denseflow's format."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

import tvl1
from tubeflow.storage.atomic_write import copy_file_atomically, write_text_atomically
from tubeflow.storage.denseflow import write_denseflow
from tubeflow.storage.filesystem import Url
from tubeflow.storage.store.cache_keys import compute_cache_key
from tubeflow.storage.store.cue_files import download_cues
from tubeflow.storage.store.paths import get_cues_directory
from tubeflow.storage.video import read_frames
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.stages.context import (
    StageContext,
    StageFailure,
    VideoJob,
    WorkerContext,
    load_worker_model,
)

SHORT_SIDE_RANGE = range(16, 2161)


def cache_cues(
    context: StageContext, short_side: int | None, job: VideoJob, worker: WorkerContext
) -> dict[str, str]:
    """Write a video's flow and part maps to the store, unless they are cached.

    Args:
        context: The run's model, settings and store.
        short_side: The shorter side of the cues in pixels, or None for the pipeline's.
        job: A probed video.
        worker: The worker's resources.

    Returns:
        The paths or URLs of the HDF5 files, under the keys "flow" and "parts".
    """
    from tubeflow.tasks.preprocessing.cue_extractor import extract_cues

    def extract_to_directory(store_directory: Path) -> tuple[Path, Path]:
        return extract_cues(
            job.source,
            load_worker_model(context, worker),
            context.run_config.settings,
            get_cues_directory(store_directory),
            short_side=short_side,
            fingerprint=job.record.fingerprint,
            progress=worker.report_progress,
        )

    root = context.store_root
    if not isinstance(root, Url):
        assert context.store_directory
        paths = extract_to_directory(context.store_directory)
        return dict(zip(("flow", "parts"), map(str, paths), strict=True))
    with TemporaryDirectory(prefix="tubeflow-") as name:
        directory = Path(name)
        download_cues(root, job.record.fingerprint, get_cues_directory(directory))
        modification_times = {path: path.stat().st_mtime_ns for path in directory.rglob("*.h5")}
        urls = {}
        for kind, path in zip(("flow", "parts"), extract_to_directory(directory), strict=True):
            urls[kind] = root / path.relative_to(directory).as_posix()
            if modification_times.get(path) != path.stat().st_mtime_ns:
                copy_file_atomically(path, urls[kind])
        return {kind: str(url) for kind, url in urls.items()}


@dataclass(frozen=True)
class DenseflowExporter:
    """Writes one directory of JPEGs per video, and a metadata file that records its inputs.

    Attributes:
        output_directory: The parent of the videos' directories.
        directory_overrides: The result of `resolve_directory_collisions`.
        settings: The flow options and the decoder.
        short_side: The shorter side of the flow in pixels, or None for the video's.
        bound: The displacement in pixels at which the JPEGs saturate.
        replace: Whether to overwrite flow that was computed from another file.
    """

    output_directory: Path
    directory_overrides: dict[str, str]
    settings: Settings
    short_side: int | None
    bound: int
    replace: bool

    def export_video(self, job: VideoJob, worker: WorkerContext) -> Path | StageFailure:
        """Write a probed video's flow unless it is up to date, and return its directory."""
        name = self.directory_overrides.get(job.source.video) or _strip_suffix(job.source.video)
        directory = self.output_directory / name
        metadata_path = self.output_directory / ".tubeflow" / f"{name}.json"
        flow_options = self.settings.flow
        key = compute_cache_key(job.record.fingerprint, flow_options, self.short_side, self.bound)
        metadata = json.loads(metadata_path.read_text()) if metadata_path.exists() else {}
        if directory.exists() and metadata.get("key") != key:
            if not self.replace and metadata.get("path") != job.record.path:
                return StageFailure(
                    f"{directory} was not exported from this file. Add --replace to overwrite it."
                )
            if any(not path.name.startswith("flow_") for path in directory.iterdir()):
                return StageFailure(
                    f"{directory} contains files other than flow. Pass another --denseflow."
                )
            shutil.rmtree(directory)
        if not directory.exists():
            write_text_atomically(metadata_path, json.dumps({"key": key, "path": job.record.path}))
            use_cuda = worker.has_gpu and tvl1.cuda_available()
            flows = tvl1.stream(
                self._read_gray_frames(job, worker),
                flow_options,
                worker.thread_count,
                device="cuda" if use_cuda else "cpu",
            )
            write_denseflow(flows, directory, self.bound)
        return directory

    def _read_gray_frames(
        self, job: VideoJob, worker: WorkerContext
    ) -> Iterator[NDArray[np.uint8]]:
        assert job.info
        width, height = job.info.width, job.info.height
        scale = self.short_side / min(width, height) if self.short_side else 1
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        for frame in read_frames(job.source.path, decoder=self.settings.decoder):
            yield tvl1.gray(frame.to_rgb(size))
            worker.report_progress(1)


def resolve_directory_collisions(video_names: Iterable[str]) -> dict[str, str]:
    """Return the directory name of each video that must keep its suffix to be unique.

    A directory is otherwise named after its video without the suffix, so clip.mp4 and clip.avi
    would collide.
    """
    stems = {name: _strip_suffix(name) for name in video_names}
    stem_counts = Counter(stems.values())
    return {name: name.lstrip("/") for name, stem in stems.items() if stem_counts[stem] > 1}


def _strip_suffix(video_name: str) -> str:
    return str(PurePosixPath(video_name.lstrip("/")).with_suffix(""))
