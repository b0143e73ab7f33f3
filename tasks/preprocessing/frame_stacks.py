"""Frame stacks: a video's three cues on every frame, the input of the full-frame streams."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import tvl1
from tubeflow.errors import DatasetError
from tubeflow.networks.classification.full_frame_clips import open_frame_stack
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.protocols import KeyFrameBatch
from tubeflow.networks.segmentation.body_parts import draw_parts
from tubeflow.networks.segmentation.fastnet import FRAME_BATCH_SIZE, FastNet
from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.datasets.ground_truth_flow import read_ground_truth_flow
from tubeflow.storage.datasets.keypoints import scale_skeleton
from tubeflow.storage.datasets.splits import Example
from tubeflow.storage.store.cache_keys import compute_cache_key
from tubeflow.storage.store.paths import get_cues_directory, get_training_directory
from tubeflow.storage.video import probe_video
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.preprocessing.cue_extractor import CueExtractor, FrameProgress
from tubeflow.tasks.preprocessing.frame_sampling import SampledFrame, SamplingGrid
from tubeflow.tasks.preprocessing.optical_flow import dequantize_flow


def stack_cues(frame: SampledFrame, options: NetworkOptions) -> NDArray[np.uint8]:
    """Return RGB, the flow image and the part map, resized to `options.frame_stack_shape`."""
    size = options.frame_stack_shape[1::-1]
    images = frame.rgb, tvl1.flow_image(dequantize_flow(frame.flow))
    resized = [Image.fromarray(image).resize(size, Image.Resampling.BILINEAR) for image in images]
    resized.append(Image.fromarray(frame.parts).resize(size, Image.Resampling.NEAREST))
    return np.dstack([np.asarray(image) for image in resized])


class FrameStack(NamedTuple):
    """A cached frame stack, with the ground truth in its frame numbering."""

    path: Path
    frame_count: int
    #: Source frames per frame of the stack.
    step: int
    #: (label, start, stop) of each annotated action.
    actions: list[tuple[int, int, int]]


@dataclass(frozen=True)
class FrameStackCache:
    """The frame stacks of a store. `digest` identifies the weights of `fastnet`."""

    fastnet: FastNet
    digest: str
    options: NetworkOptions
    settings: Settings
    store_directory: Path

    def cache_frame_stack(
        self, example: Example, fingerprint: str, progress: FrameProgress | None
    ) -> FrameStack:
        """Return a video's frame stack, computing it unless it is cached.

        Raises:
            DatasetError: The options need keypoints or ground-truth flow that the video lacks.
            VideoError: The video cannot be decoded.
        """
        path = self._write_if_missing(example, fingerprint, progress)
        step = SamplingGrid.from_video_info(probe_video(example.source.path)).step
        frame_count = len(open_frame_stack(path, self.options))
        actions = [
            (tube.label, tube.start_frame // step, -(-tube.stop_frame // step))
            for tube in example.tubes
        ]
        if not actions and example.label >= 0:
            actions = [(example.label, 0, frame_count)]
        return FrameStack(path, frame_count, step, actions)

    def _write_if_missing(
        self, example: Example, fingerprint: str, progress: FrameProgress | None
    ) -> Path:
        source, options, settings = example.source, self.options, self.settings
        skeletons = _read_required_skeletons(example) if options.true_parts else None
        flows = flow_digest = None
        if options.true_flow:
            flows = read_ground_truth_flow(options.true_flow, source.video)
            flow_digest = hashlib.sha256(flows.tobytes()).hexdigest()
        cue_inputs = repr(skeletons) if skeletons else self.digest, settings.flow
        key = compute_cache_key(
            source.numbering, options.frame_stack_shape, cue_inputs, flow_digest
        )
        path = get_training_directory(self.store_directory) / f"{fingerprint}-reel-{key}.bin"
        if path.exists():
            return path

        cue_directory = get_cues_directory(self.store_directory) if settings.keep_cues else None
        device = next(self.fastnet.parameters()).device
        with (
            write_file_atomically(path) as temporary_path,
            temporary_path.open("wb") as file,
            CueExtractor(
                source, device, settings, cue_directory, progress, fingerprint=fingerprint
            ) as extractor,
        ):
            frames, grid = extractor.read_frames(), extractor.grid
            scale_x, scale_y = 1 / grid.compute_source_scale(extractor.info)[:2]
            for frame in frames if skeletons else self._segment_frames(frames):
                if skeletons:
                    people = skeletons[min(frame.index, len(skeletons) - 1)]
                    scaled_people = [scale_skeleton(person, scale_x, scale_y) for person in people]
                    frame.parts = draw_parts(scaled_people, grid.width, grid.height)
                if flows is not None:
                    flow = flows[min(frame.index, len(flows) - 1)]
                    frame.flow = tvl1.quantize_flow(flow * (scale_x, scale_y) * grid.step)
                file.write(stack_cues(frame, options).tobytes())
        return path

    def _segment_frames(self, frames: Iterable[SampledFrame]) -> Iterator[SampledFrame]:
        for batch in batched(frames, FRAME_BATCH_SIZE):
            part_maps = self.fastnet.segment_parts(KeyFrameBatch([frame.rgb for frame in batch]))
            for frame, parts in zip(batch, part_maps, strict=True):
                frame.parts = parts
                yield frame


def _read_required_skeletons(example: Example) -> list:
    if not example.read_skeletons or not (skeletons := example.read_skeletons()):
        raise DatasetError(
            "network.true_parts=true requires keypoint annotations; "
            f"video {example.source.video!r} has none."
        )
    return skeletons
