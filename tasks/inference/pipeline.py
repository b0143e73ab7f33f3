"""From a video's pixels to tracks, their embeddings, and action scores on each frame."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.storage.formats.person_boxes import PersonBoxes
from tubeflow.storage.store.schemas import Detections
from tubeflow.storage.store.track_tables import Embeddings, Tracks
from tubeflow.storage.video import Source, VideoInfo
from tubeflow.tasks.config.labels import Labels
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.inference.action_scoring import score_tracks
from tubeflow.tasks.inference.embedding import add_appearance
from tubeflow.tasks.inference.full_frame_windows import extract_full_frame_clips
from tubeflow.tasks.inference.motion_descriptor import describe_track_window
from tubeflow.tasks.inference.person_clips import extract_person_clip
from tubeflow.tasks.inference.track_rows import TrackCollector
from tubeflow.tasks.inference.windows import WindowClip, slide_windows
from tubeflow.tasks.preprocessing.cue_extractor import CueExtractor, FrameProgress
from tubeflow.tasks.tracking.imported_tracks import TrackImporter
from tubeflow.tasks.tracking.key_frame_detection import KeyFrameDetector
from tubeflow.tasks.tracking.person_detection import PersonSelector
from tubeflow.tasks.tracking.track_builder import build_tracks
from tubeflow.tasks.tracking.track_types import TrackedInterval, select_tracking_parameters

_CLIP_EXTRACTORS = {"person": extract_person_clip, "descriptor": describe_track_window}


class ScoredVideo(NamedTuple):
    """Everything that `score_video` computes. Boxes and frames are the source's."""

    detections: Detections
    tracks: Tracks
    embeddings: Embeddings
    #: The video's properties, with the number of frames that were decoded.
    info: VideoInfo
    #: The seconds spent in each stage.
    stage_seconds: dict[str, float]
    #: Set if the video has more people at a time than are tracked, or boxes that do not fit it.
    warning: str | None


def score_video(
    source: Source,
    components: PipelineComponents,
    settings: Settings,
    cue_directory: Path | None = None,
    *,
    labels: Labels | None = None,
    fingerprint: str | None = None,
    progress: FrameProgress | None = None,
    person_boxes: PersonBoxes | None = None,
) -> ScoredVideo:
    """Track and score the people in one video. Only a few seconds of frames are in memory.

    Args:
        source: The video.
        components: A loaded model of any architecture.
        settings: Provides `flow`, `people`, `testing` and `decoder`.
        cue_directory: The cache that flow is read from, and flow and part maps are added to.
        labels: The labels to score, by default the model's trained labels.
        fingerprint: The video's fingerprint, if the caller has computed it.
        progress: Receives the number of newly decoded frames.
        person_boxes: Detections or tracks that replace the model's detector.

    Raises:
        VideoError: The video cannot be decoded.
    """
    selector = PersonSelector(components, settings.people)
    with CueExtractor(
        source, components.device, settings, cue_directory, progress,
        fingerprint=fingerprint, sampling_fps=components.sampling_fps,
        flow_solver=components.stream_flow,
    ) as extractor:  # fmt: skip
        detector = KeyFrameDetector(selector, extractor.info)
        collector = TrackCollector(
            extractor.info, extractor.grid.compute_source_scale(extractor.info)
        )
        time_stage = extractor.time_stage

        intervals = extractor.read_intervals(components)
        importer = None
        if person_boxes is None:
            detected = time_stage("people and parts", detector.detect_people(intervals))
            tracked = build_tracks(detected, select_tracking_parameters(selector))
            tracked = time_stage("tracking", map(collector.add_interval, tracked))
        else:
            importer = TrackImporter(
                person_boxes, components, extractor.info, extractor.grid,
                settings.people.min_confidence,
            )  # fmt: skip
            tracked = time_stage("people and parts", importer.build_tracks(intervals))
        tracked = time_stage("writing cues", extractor.write_parts(tracked, components.card))
        tracked = time_stage("appearance", add_appearance(tracked, components))
        for clips, features in time_stage("chain", embed_windows(tracked, components, settings)):
            collector.add_embeddings(clips, features)

    start_time = time.perf_counter()
    tracks, embeddings = (importer or collector).take_tracks(), collector.take_embeddings()
    labels = labels or Labels(components.card.labels)
    detections = score_tracks(tracks, embeddings, components, labels, settings.people)
    extractor.stage_seconds["chain"] += time.perf_counter() - start_time
    stage_seconds = dict(extractor.stage_seconds)
    return ScoredVideo(
        detections,
        tracks,
        embeddings,
        extractor.info,
        stage_seconds,
        (importer or detector).warning,
    )


def embed_windows(
    intervals: Iterable[TrackedInterval], components: PipelineComponents, settings: Settings
) -> Iterator[tuple[list[WindowClip], NDArray[np.float32]]]:
    """Yield the clips of each window that has people, with the feature extractor's output."""
    extract_embeddings = components.feature_extractor.extract_embeddings
    if components.clip_type == "full_frame":
        options, crop_count = components.card.network, settings.testing.crops
        for clips in filter(None, extract_full_frame_clips(intervals, options, crop_count)):
            yield clips, extract_embeddings([clips[0].clip]).repeat(len(clips), 0)
        return
    extract_clip = _CLIP_EXTRACTORS[components.clip_type]
    for window in slide_windows(intervals):
        if clips := [window.label_clip(x, extract_clip(window, x)) for x in window.tracks]:
            yield clips, extract_embeddings([clip.clip for clip in clips])
