"""Caches a video's training inputs: key frames for the detector, and person clips for the chain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from ojla import Tube
from tubeflow.networks.loading.person_clip_model import PersonClipComponents
from tubeflow.networks.training.single_shot_training import encode_key_frames
from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.datasets.splits import Example
from tubeflow.storage.store.paths import (
    get_cues_directory,
    get_pyramid_cache_directory,
    get_training_directory,
)
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.inference.embedding import add_appearance
from tubeflow.tasks.inference.windows import slide_windows
from tubeflow.tasks.preprocessing.cue_extractor import CueExtractor, FrameProgress
from tubeflow.tasks.preprocessing.frame_sampling import KeyFrameInterval
from tubeflow.tasks.tracking.key_frame_detection import KeyFrameDetector
from tubeflow.tasks.tracking.person_detection import PersonSelector
from tubeflow.tasks.tracking.track_builder import build_tracks
from tubeflow.tasks.tracking.track_types import select_tracking_parameters
from tubeflow.tasks.training.cache_keys import compute_training_key
from tubeflow.tasks.training.target_assignment import build_labelled_clips

type Arrays = dict[str, NDArray]
type ArrayBuilder = Callable[[Iterator[KeyFrameInterval], list[Tube]], Arrays]

_KEY_FRAME_BATCH_SIZE = 16


@dataclass(frozen=True)
class FeatureCache:
    """One video's files in the training directory, named by `fingerprint` and a key of all inputs.

    Half of the training videos, selected by fingerprint, are flipped horizontally before feature
    extraction, because cached features cannot be flipped.
    """

    example: Example
    fingerprint: str
    components: PersonClipComponents
    settings: Settings
    store_directory: Path
    report_progress: FrameProgress | None = None

    def cache_key_frames(self) -> Path:
        """Cache the key frames' pyramids; return the file of their motion planes and boxes."""
        networks = self.components.pyramid_networks
        pyramid_directory = get_pyramid_cache_directory(self.store_directory)

        def build_arrays(intervals: Iterator[KeyFrameInterval], ground_truth: list[Tube]) -> Arrays:
            inputs, boxes = [], []
            key_frames = (
                frame
                for interval in intervals
                for frame in interval.new_key_frames
                if self.example.is_annotated(frame.index)
            )
            for batch in batched(key_frames, _KEY_FRAME_BATCH_SIZE):
                images = [frame.rgb for frame in batch]
                motions = [frame.compute_motion() for frame in batch]
                inputs += networks.cache_single_shot_inputs(images, motions, pyramid_directory)
                boxes += [_get_boxes_at_frame(ground_truth, frame.index) for frame in batch]
            return encode_key_frames(inputs, boxes)

        return self._cache_arrays("keys", (), build_arrays, is_test=False)

    def cache_person_clips(self, is_test: bool = False) -> Path:
        """Return the file of every person's labelled clips.

        Args:
            is_test: Never flip the video, and bypass the quantized pyramid cache.
        """
        components, options = self.components, self.settings.people
        pyramid_directory = None if is_test else get_pyramid_cache_directory(self.store_directory)
        selector = PersonSelector(
            components, options, unassisted=True, cache_directory=pyramid_directory
        )

        def build_arrays(intervals: Iterator[KeyFrameInterval], ground_truth: list[Tube]) -> Arrays:
            detector = KeyFrameDetector(selector, skips_key_frames=False)
            parameters = select_tracking_parameters(selector)
            tracked = build_tracks(detector.detect_people(intervals), parameters)
            windows = slide_windows(add_appearance(tracked, components, reuse=False))
            windows = (
                window
                for window in windows
                if all(self.example.is_annotated(frame.index) for frame in window.frames)
            )
            return build_labelled_clips(windows, ground_truth)

        detector_digest = components.card.digest if options.boxes == "single-shot" else None
        kind = "tests" if is_test else "clips"
        return self._cache_arrays(kind, (options, detector_digest), build_arrays, is_test)

    def _cache_arrays(
        self, kind: str, key_inputs: tuple, build_arrays: ArrayBuilder, is_test: bool
    ) -> Path:
        source, tubes = self.example.source, self.example.tubes
        components, settings = self.components, self.settings
        if frames := self.example.annotated_frames:
            key_inputs += (frames.start, frames.stop)
        key = compute_training_key(
            [(tube.label, tube.start_frame, tube.boxes.tolist()) for tube in tubes],
            source.numbering,
            components.card.segmenter_digest,
            components.pyramid_networks.backbone.digest,
            settings.flow,
            key_inputs,
        )
        file_name = f"{self.fingerprint}-{kind}-{key}.safetensors"
        path = get_training_directory(self.store_directory) / file_name
        if path.exists():
            return path

        cue_directory = get_cues_directory(self.store_directory) if settings.keep_cues else None
        is_flipped = not is_test and int(self.fingerprint[:2], 16) % 2 == 1
        with (
            write_file_atomically(path) as temporary_path,
            CueExtractor(
                source, components.device, settings, cue_directory, self.report_progress,
                fingerprint=self.fingerprint,
            ) as extractor,
        ):  # fmt: skip
            scale, width = extractor.grid.compute_source_scale(extractor.info), extractor.grid.width
            tubes = [replace(tube, boxes=tube.boxes / scale) for tube in tubes]
            if is_flipped:
                tubes = [replace(tube, boxes=_flip_boxes(tube.boxes, width)) for tube in tubes]
            arrays = build_arrays(extractor.read_intervals(components, is_flipped), tubes)
            temporary_path.write_bytes(save(arrays))
        return path


def _get_boxes_at_frame(tubes: list[Tube], frame_index: int) -> NDArray[np.float32]:
    boxes = [
        tube.boxes[frame_index - tube.start_frame]
        for tube in tubes
        if tube.start_frame <= frame_index < tube.stop_frame
    ]
    return np.array(boxes, np.float32).reshape(-1, 4)


def _flip_boxes(boxes: NDArray[np.float32], frame_width: int) -> NDArray[np.float32]:
    left, top, right, bottom = boxes.T
    return np.column_stack([frame_width - right, top, frame_width - left, bottom])
