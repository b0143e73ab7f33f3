"""A loaded model, as the pipeline uses it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from tubeflow.networks.batch_executor import BatchExecutor
from tubeflow.networks.loading.model_card import ModelCard
from tubeflow.networks.protocols import (
    ActionScorer,
    ActorDetector,
    FeatureExtractor,
    ImageEncoder,
    KeyFrameBatch,
    KeyFrameOutputs,
    PartSegmenter,
    PersonDetector,
)


@dataclass(frozen=True, kw_only=True)
class PipelineComponents:
    """A model's networks behind their protocols, and the parameters of its pipeline."""

    card: ModelCard
    device: torch.device
    #: The rate that sampled frames stay near.
    sampling_fps: float = 27.5
    #: The time from one key frame to the next, and the most sampled frames that it may span.
    key_frame_interval_s: float
    max_key_frame_stride: int = 8
    #: Whether the detector's resolution follows the size of the people in view.
    adapts_resolution: bool = False
    #: Whether slow people may be interpolated over a key frame, and keep their image embedding.
    interpolates_key_frames: bool = False
    #: The input of `feature_extractor`: a `PersonClip`, a `FullFrameClip` or a descriptor vector.
    clip_type: Literal["person", "full_frame", "descriptor"]
    #: How `no_action` follows from the labels' scores: 1 minus their sum, or their maximum.
    score_type: Literal["exclusive", "independent"]
    executor: BatchExecutor

    part_segmenter: PartSegmenter
    #: Without detectors, boxes come from the part maps, whatever `people.boxes` is.
    person_detector: PersonDetector | None = None
    actor_detector: ActorDetector | None = None
    #: Computes `PersonClip.appearance`.
    image_encoder: ImageEncoder | None = None
    feature_extractor: FeatureExtractor[Any]
    #: Scores `card.labels`.
    action_scorer: ActionScorer
    #: Returns the scorer of (text labels, the trained labels that compete with them).
    load_text_scorer: Callable[[tuple[str, ...], tuple[str, ...]], ActionScorer] | None = None
    #: Maps grayscale images and the flow's options to quantized flow, if another process solves it.
    stream_flow: Callable[[Iterable[NDArray], Any], Iterator[NDArray[np.uint8]]] | None = None

    def compute_key_frame_stride(self, sampled_fps: float) -> int:
        """Return the number of sampled frames from one key frame to the next."""
        stride = round(self.key_frame_interval_s * sampled_fps)
        return min(max(stride, 1), self.max_key_frame_stride)

    def run_networks(
        self,
        images: Sequence[NDArray[np.uint8]],
        *,
        detect_people: bool = False,
        detect_actors: bool = False,
        motions: Sequence[NDArray[np.int8]] | None = None,
        cache_directory: Path | None = None,
        output_size: tuple[int, int] | None = None,
    ) -> list[KeyFrameOutputs]:
        """Run the segmenter, and the requested detectors that the model has, on key frames.

        The other arguments are as in `KeyFrameBatch`, with any number of images.
        """

        def run_batch(rows: slice) -> list[KeyFrameOutputs]:
            batch = KeyFrameBatch(
                images[rows], motions and motions[rows], cache_directory, output_size
            )
            part_maps = self.part_segmenter.segment_parts(batch)
            people: Sequence[Any] = [None] * len(part_maps)
            actors = people
            if detect_people and self.person_detector:
                people = self.person_detector.detect_people(batch)
            if detect_actors and self.actor_detector:
                actors = self.actor_detector.detect_actors(batch)
            return list(map(KeyFrameOutputs, part_maps, people, actors))

        return self.executor.map_batches(run_batch, len(images))
