"""Stored tubes drawn on their videos: one MP4 file for each video, or for each tube."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ojla import Tube
from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.store import Store
from tubeflow.storage.store.cue_files import CueReader
from tubeflow.storage.store.paths import (
    build_video_output_path,
    get_renders_directory,
    sanitize_file_name,
)
from tubeflow.storage.store.queries import filter_tubes, select_videos, validate_labels
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.store.video_discovery import identify_video
from tubeflow.storage.video import Frame, Size, read_frames, read_spans
from tubeflow.storage.video.mp4_writer import open_mp4_writer
from tubeflow.tasks.reporting import overlays

#: The maximum longer side of a panel, in pixels.
MAX_SIDE, MAX_SIDE_WITH_CUES = 1280, 640
#: Each open encoder holds about 30 MB at 640x360.
MAX_OPEN_CLIPS = 4


class Clip(NamedTuple):
    """An output file that shows one tube during a range of frames."""

    path: Path
    tube: Tube
    frames: range


def render_videos(
    store: Store,
    output_directory: Path | None = None,
    *,
    videos: Sequence[str] = (),
    labels: Collection[str] = (),
    min_score: float | None = None,
    cues: Sequence[str] = (),
    clips: bool = False,
) -> Iterator[Path]:
    """Write MP4 files with the tubes' boxes and labels.

    Args:
        store: The store that holds the tubes.
        output_directory: By default STORE/renders.
        videos: Video names or paths. By default every finished video.
        labels: Draw only these labels, and only videos that have them.
        min_score: The minimum tube score. By default half of each video's top score.
        cues: The kinds of cue ("flow", "parts") to draw in further panels.
        clips: Write one file for each tube, cut to its frames.

    Yields:
        The path of each file, once it is complete.

    Raises:
        ConfigurationError: A video, label or cue is unknown, or no tube matches the filters.
        VideoError: A video could not be rendered. Raised after the others are written.
    """
    if unknown_cues := set(cues) - set(overlays.CUE_KINDS):
        raise ConfigurationError(
            f"Unknown cue {unknown_cues.pop()!r}. Choose from {', '.join(overlays.CUE_KINDS)}."
        )
    directory = (
        (output_directory or get_renders_directory(store.local_directory)).expanduser().resolve()
    )
    records = select_videos(store, videos)
    validate_labels(records, labels)
    errors, has_output = [], False
    for record in records:
        stored_tubes = store.read_tubes([record])[record.video]
        tubes = filter_tubes(overlays.select_top_tubes(stored_tubes, min_score), record, labels)
        if not tubes and (clips or labels):
            continue
        try:
            with overlays.open_cached_cues(store, record, cues) as readers:
                validate_renderable(record, set(cues) - readers.keys())
                renderer = FrameRenderer(record, readers)
                if clips:
                    tube_ids = {id(tube): tube_id for tube_id, tube in enumerate(stored_tubes)}
                    plan = [_plan_clip(record, tube_ids[id(x)], x, directory) for x in tubes]
                    yield from render_clips(store, renderer, plan)
                else:
                    yield _render_video(renderer, tubes, directory)
            has_output = True
        except VideoError as error:
            errors.append(error)
    if errors:
        raise VideoError(f"Could not render {len(errors)} of {len(records)} videos.\n{errors[0]}")
    if not has_output:
        raise ConfigurationError(
            f"No tube matches labels={sorted(labels)} and min_score={min_score}. "
            "Try a lower --min-score."
        )


def validate_renderable(record: VideoRecord, missing_cues: Collection[str] = ()) -> None:
    """Raise VideoError if the video's file is missing or has changed, or a cue is missing."""
    if not record.width:
        raise VideoError(f"{record.video}: it was linked from imported boxes and has no video file")
    if identify_video(record.source, record).fingerprint != record.fingerprint:
        raise VideoError(f"{record.video}: the file has changed. Run `tubeflow detect` again.")
    if missing_cues:
        raise VideoError(
            f"{record.video}: the store has no cached {' or '.join(sorted(missing_cues))}. "
            "Run `tubeflow extract` on the video."
        )


class FrameRenderer:
    """Draws the frames of one video, with a panel to the right for each cue."""

    def __init__(
        self, record: VideoRecord, cues: dict[str, CueReader], max_side: int = MAX_SIDE
    ) -> None:
        self.record, self.cues = record, cues
        self.source_size = record.width, record.height
        long_side = min(max(self.source_size), MAX_SIDE_WITH_CUES if cues else max_side)
        # yuv420p requires even dimensions.
        width, height = (s + s % 2 for s in overlays.scale_size(self.source_size, long_side))
        self.panel_size: Size = width, height
        self.output_size: Size = width * (1 + len(cues)), height

    def draw_frame(self, frame: Frame, tubes: Sequence[Tube]) -> Image.Image:
        rgb = frame.to_rgb(self.panel_size)
        boxes = overlays.build_box_overlays(frame.index, tubes, self.record.labels)
        image = overlays.draw_boxes(rgb, boxes, self.source_size)
        if self.cues:
            image = image.crop((0, 0, *self.output_size))
            for column, panel in enumerate(overlays.draw_cues(frame.index, rgb, self.cues), 1):
                image.paste(panel, (column * self.panel_size[0], 0))
        return image


def _render_video(renderer: FrameRenderer, tubes: Sequence[Tube], output_directory: Path) -> Path:
    record = renderer.record
    path = build_video_output_path(output_directory, record.video, ".tubes.mp4")
    pending_tubes = sorted(tubes, key=lambda tube: -tube.start_frame)
    active_tubes: list[Tube] = []
    with open_mp4_writer(path, renderer.output_size, record.fps) as write_frame:
        for frame in read_frames(record.path, record.source.numbering):
            while pending_tubes and pending_tubes[-1].start_frame <= frame.index:
                active_tubes = overlays.select_top_tubes([*active_tubes, pending_tubes.pop()], 0.0)
            active_tubes = [tube for tube in active_tubes if frame.index < tube.stop_frame]
            write_frame(renderer.draw_frame(frame, active_tubes), frame.start_s)
    return path


def _plan_clip(record: VideoRecord, tube_id: int, tube: Tube, output_directory: Path) -> Clip:
    # A dot in the label would make VIDEO.TUBE_ID.LABEL ambiguous.
    label = sanitize_file_name(record.labels[tube.label].replace(".", "_"))
    path = build_video_output_path(output_directory, record.video, f".{tube_id}.{label}.mp4")
    return Clip(path, tube, range(tube.start_frame, tube.stop_frame))


def render_clips(store: Store, renderer: FrameRenderer, clips: Sequence[Clip]) -> Iterator[Path]:
    """Write clips of one video, and yield the path of each once it is complete.

    Raises:
        VideoError: The video cannot be decoded.
    """
    start_frames = [clip.frames.start for clip in clips]
    start_times = overlays.read_start_times(store, renderer.record, start_frames)
    for batch in _split_into_passes(clips):
        yield from _render_pass(renderer, batch, start_times)


def _split_into_passes(clips: Sequence[Clip]) -> list[list[Clip]]:
    """Group clips into the fewest decoding passes that have at most MAX_OPEN_CLIPS on any frame."""
    passes: dict[int, list[Clip]] = defaultdict(list)
    busy_slots: list[tuple[int, int]] = []  # a heap of (stop_frame, slot)
    free_slots: list[int] = []
    for clip in sorted(clips, key=lambda clip: clip.frames.start):
        while busy_slots and busy_slots[0][0] <= clip.frames.start:
            heapq.heappush(free_slots, heapq.heappop(busy_slots)[1])
        slot = heapq.heappop(free_slots) if free_slots else len(busy_slots)
        heapq.heappush(busy_slots, (clip.frames.stop, slot))
        passes[slot // MAX_OPEN_CLIPS].append(clip)
    return list(passes.values())


def _render_pass(
    renderer: FrameRenderer, clips: Sequence[Clip], start_times: dict[int, float]
) -> Iterator[Path]:
    """Write `clips`, which are in order of start frame, in one decoding pass."""
    record = renderer.record
    spans = [(x.frames.start, x.frames.stop, start_times[x.frames.start]) for x in clips]
    pending_clips = list(reversed(clips))
    open_clips: dict[Path, tuple[Clip, ExitStack, Callable[[Image.Image, float], None], float]] = {}
    with ExitStack() as all_writers:
        for frame in read_spans(record.source, spans):
            while pending_clips and pending_clips[-1].frames.start <= frame.index:
                clip, stack = pending_clips.pop(), all_writers.enter_context(ExitStack())
                writer = open_mp4_writer(clip.path, renderer.output_size, record.fps)
                open_clips[clip.path] = clip, stack, stack.enter_context(writer), frame.start_s
            for clip, stack, write_frame, start_s in list(open_clips.values()):
                write_frame(renderer.draw_frame(frame, [clip.tube]), frame.start_s - start_s)
                if frame.index + 1 >= min(clip.frames.stop, record.frames):
                    stack.close()
                    del open_clips[clip.path]
                    yield clip.path
