"""One decoding pass over a video that computes its flow and part maps, and caches them."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tvl1
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.loading.model_card import ModelCard
from tubeflow.storage.store.cache_keys import compute_cache_key
from tubeflow.storage.store.cue_files import CueWriter, get_cue_path, is_cue_cached, open_cue
from tubeflow.storage.video import Source, compute_fingerprint, probe_video, read_frames
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.preprocessing.frame_sampling import (
    SAMPLING_FPS,
    SHORT_SIDE,
    KeyFrameInterval,
    SampledFrame,
    SamplingGrid,
    sample_frames,
    split_into_intervals,
)
from tubeflow.tasks.preprocessing.optical_flow import (
    FlowSolver,
    add_nearby_flows,
    compute_flow,
    mirror_frames,
    stream_flow,
)
from tubeflow.tasks.preprocessing.part_propagation import propagate_parts
from tubeflow.tasks.preprocessing.shot_detection import detect_shots

#: Called with the number of source frames completed since the previous call.
FrameProgress = Callable[[int], None]


class CueExtractor(ExitStack):
    """A context that reads one video once. New cue files are committed if it exits normally.

    Args:
        source: The video.
        device: Selects the GPU solver for the flow if it is a CUDA device.
        settings: Provides `flow` and `decoder`.
        cue_directory: The cache of flow and part maps, or None for no caching.
        progress: Receives the frame counts.
        short_side: The shorter side of the sampled frames in pixels, by default `SHORT_SIDE`.
        fingerprint: The video's fingerprint. It is computed if it is needed and not given.
        sampling_fps: The rate that sampled frames stay near.
        flow_solver: Computes the flow instead of this process.

    Raises:
        VideoError: The video cannot be decoded.
    """

    def __init__(
        self,
        source: Source,
        device: torch.device,
        settings: Settings,
        cue_directory: Path | None,
        progress: FrameProgress | None = None,
        short_side: int | None = None,
        fingerprint: str | None = None,
        sampling_fps: float = SAMPLING_FPS,
        flow_solver: FlowSolver | None = None,
    ) -> None:
        super().__init__()
        self._flow_solver = flow_solver
        self.source, self.device, self.settings, self.progress = source, device, settings, progress
        #: `frame_count` is the number of source frames read so far.
        self.info = replace(probe_video(source.path), frame_count=0)
        self.grid = SamplingGrid.from_video_info(self.info, short_side or SHORT_SIDE, sampling_fps)
        self.sampled_fps = self.info.fps / self.grid.step
        #: The time in each stage, excluding its upstream stages.
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self._get_cue_path: Callable[[str, str], Path] | None = None
        if cue_directory:
            fingerprint = fingerprint or compute_fingerprint(source.path)
            self._get_cue_path = partial(get_cue_path, cue_directory, fingerprint)
        #: None makes the cues outputs, which are never discarded.
        self.max_cue_bytes: float | None = settings.max_cues_gb * 1e9
        self._flow_key = compute_cache_key(source.numbering, self.grid, settings.flow)
        self.flow_path = self._get_cue_path("flow", self._flow_key) if self._get_cue_path else None

    def get_parts_path(self, card: ModelCard) -> Path | None:
        """Return the cache file of this model's part maps, or None without a cue directory."""
        key = compute_cache_key(self._flow_key, card.segmenter_digest)
        return self._get_cue_path("parts", key) if self._get_cue_path else None

    def read_frames(self, keep_source: bool = False) -> Iterator[SampledFrame]:
        """Yield the sampled frames with their `flow` and `shot`."""
        source_frames = read_frames(self.source.path, self.source.numbering, self.settings.decoder)
        frames = self.time_stage("decode", sample_frames(source_frames, self.grid, keep_source))
        frames = self.time_stage("flow", self._add_flow(frames))
        return detect_shots(self.time_stage("writing cues", self._write_flow(frames)))

    def read_intervals(
        self, components: PipelineComponents, mirrored: bool = False
    ) -> Iterator[KeyFrameInterval]:
        """Yield a model's key-frame intervals, flipped horizontally if `mirrored`."""
        frames = self.read_frames(keep_source=components.adapts_resolution)
        frames = mirror_frames(frames) if mirrored else frames
        frames = add_nearby_flows(frames) if components.actor_detector else frames
        return split_into_intervals(frames, components.compute_key_frame_stride(self.sampled_fps))

    def write_parts[Item: tuple](self, items: Iterable[Item], card: ModelCard) -> Iterator[Item]:
        """Cache the part maps of the `KeyFrameInterval` that each item starts with."""
        writer = self._open_writer(self.get_parts_path(card))
        for item in items:
            if writer:
                frames = item[0].exclusive_frames
                writer.append(np.stack([x.parts for x in frames]), [x.index for x in frames])
            yield item

    def time_stage[Item](self, stage: str, items: Iterable[Item]) -> Iterator[Item]:
        """Yield `items`, adding to `stage` the production time that no other stage has recorded."""
        iterator = iter(items)
        while True:
            start = time.perf_counter() - sum(self.stage_seconds.values())
            item = next(iterator, None)
            elapsed_s = time.perf_counter() - sum(self.stage_seconds.values()) - start
            self.stage_seconds[stage] += elapsed_s
            if item is None:
                return
            yield item

    def _add_flow(self, frames: Iterable[SampledFrame]) -> Iterator[SampledFrame]:
        if (cached_flows := open_cue(self.flow_path)) is not None:
            self.enter_context(cached_flows)
            for frame, flow in zip(frames, cached_flows, strict=True):
                frame.flow = flow
                yield frame
        else:
            on_gpu = self.device.type == "cuda" and tvl1.cuda_available()
            solver = partial(stream_flow, thread_count=torch.get_num_threads(), on_gpu=on_gpu)
            yield from compute_flow(frames, self.settings.flow, self._flow_solver or solver)

    def _validate_source(self, frames: Iterable[SampledFrame]) -> Iterator[SampledFrame]:
        """Fail after the last frame if the file was replaced, so that no cue is committed."""
        yield from frames
        self.source.validate_unchanged()

    def _write_flow(self, frames: Iterable[SampledFrame]) -> Iterator[SampledFrame]:
        writer = self._open_writer(self.flow_path, scale=tvl1.FLOW_SCALE, offset=tvl1.FLOW_OFFSET)
        for frame in self._validate_source(frames):
            if writer:
                writer.append(frame.flow[None], [frame.index])
            frame_count = len(frame.source_timestamps)
            self.info = replace(self.info, frame_count=self.info.frame_count + frame_count)
            if self.progress:
                self.progress(frame_count)
            yield frame

    def _open_writer(self, path: Path | None, **attributes: int) -> CueWriter | None:
        if path is None or is_cue_cached(path):
            return None
        writer = CueWriter(path, self.max_cue_bytes, step=self.grid.step, **attributes)
        return self.enter_context(writer)


def extract_cues(
    source: Source,
    components: PipelineComponents,
    settings: Settings,
    cue_directory: Path,
    *,
    short_side: int | None = None,
    fingerprint: str | None = None,
    progress: FrameProgress | None = None,
) -> tuple[Path, Path]:
    """Cache a video's flow and part maps, unless both are cached.

    The arguments are those of `CueExtractor`, and the model whose segmenter is used.

    Returns:
        The paths of the flow file and the part map file.
    """
    with CueExtractor(
        source, components.device, settings, cue_directory, progress, short_side, fingerprint
    ) as extractor:
        extractor.max_cue_bytes = None
        flow_path, parts_path = extractor.flow_path, extractor.get_parts_path(components.card)
        assert flow_path and parts_path
        if not (is_cue_cached(flow_path) and is_cue_cached(parts_path)):
            intervals = extractor.read_intervals(components)
            segmented = ((_segment_interval(x, components),) for x in intervals)
            deque(extractor.write_parts(segmented, components.card), maxlen=0)
        return flow_path, parts_path


def _segment_interval(
    interval: KeyFrameInterval, components: PipelineComponents
) -> KeyFrameInterval:
    key_frames = interval.new_key_frames
    outputs = components.run_networks([frame.rgb for frame in key_frames])
    for frame, output in zip(key_frames, outputs, strict=True):
        frame.parts = output.parts
    propagate_parts(interval.frames, has_last_parts=True)
    return interval
