"""One copy of a model's networks that many videos share, and the components that call it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import tvl1
from tubeflow.networks.batch_executor import BatchQueue
from tubeflow.networks.classification.embedding_layout import APPEARANCE_WIDTH
from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.networks.protocols import KeyFrameOutputs
from tubeflow.tasks.preprocessing.optical_flow import stream_flow

#: Calls `NetworkServer.handle_request` in the server's process.
type SendRequest = Callable[..., Any]

KEY_FRAME_BATCH_SIZE = 64
CROP_BATCH_SIZE = 64
#: A full-frame clip is up to 10 crops of 16 frames through C3D.
CLIP_BATCH_SIZES = {"person": 128, "full_frame": 8}
#: The time that an input waits for a full batch, for each video in flight. The other videos keep
#: the cores busy meanwhile, so the fewer there are, the shorter the wait must be.
TIMEOUT_PER_VIDEO_S = 0.001
_FLOW_REQUEST_PAIRS = 32


class NetworkServer:
    """Runs the requests of many videos on one device, with one `BatchQueue` for each network.

    Attributes:
        queues: The queues by name.
        solves_flow: Whether the device computes the optical flow too.
    """

    def __init__(self, components: PipelineComponents) -> None:
        self.components, self._video_count = components, 0
        self._lock = threading.Lock()
        self.solves_flow = components.device.type == "cuda" and tvl1.cuda_available()
        networks: dict[str, tuple[Callable[[Any, list[Any]], Sequence[Any] | NDArray], int]] = {
            "key frames": (self._run_key_frames, KEY_FRAME_BATCH_SIZE)
        }
        if encoder := components.image_encoder:
            networks["crops"] = lambda _, images: encoder.encode_images(images), CROP_BATCH_SIZE
        if batch_size := CLIP_BATCH_SIZES.get(components.clip_type):
            extractor = components.feature_extractor
            networks["clips"] = lambda _, clips: extractor.extract_embeddings(clips), batch_size
        self.queues = {
            name: BatchQueue(_adapt_to_device(run_batch, components.device), batch_size, 0)
            for name, (run_batch, batch_size) in networks.items()
        }

    def handle_request(self, name: str, key: Any, inputs: Sequence[Any]) -> list[Any]:
        """Return the outputs of a queue, or of "flow", whose key is its options. Thread-safe."""
        if name == "flow":
            return list(stream_flow(inputs, key, on_gpu=self.components.device.type == "cuda"))
        return self.queues[name].submit_inputs(key, inputs).result()

    @contextmanager
    def register_video(self) -> Iterator[None]:
        """Count one more video in flight within the block."""
        self._add_videos(1)
        try:
            yield
        finally:
            self._add_videos(-1)

    def close(self) -> None:
        """Stop the queues' threads."""
        for queue in self.queues.values():
            queue.close()

    def _add_videos(self, increment: int) -> None:
        with self._lock:
            self._video_count += increment
            for queue in self.queues.values():
                queue.set_timeout(TIMEOUT_PER_VIDEO_S * max(self._video_count - 1, 0))

    def _run_key_frames(self, key: Any, inputs: list[Any]) -> list[KeyFrameOutputs]:
        (_, has_motion, options), (images, motions) = key, zip(*inputs, strict=True)
        return self.components.run_networks(
            images, motions=motions if has_motion else None, **dict(options)
        )


def _adapt_to_device(
    run_batch: Callable[[Any, list[Any]], Sequence[Any] | NDArray], device: torch.device
) -> Callable[[Any, list[Any]], Sequence[Any] | NDArray]:
    """On a GPU, run on a stream that does not wait for the other networks, in few batch sizes."""
    if device.type != "cuda":
        return run_batch
    stream = torch.cuda.Stream(device, priority=-1)  # The flow's kernels are long, and can wait.

    def run_padded_batch(key: Any, inputs: list[Any]) -> Sequence[Any] | NDArray:
        # cuDNN plans each layer again for every new batch size, which takes longer than the batch.
        padded_size = 1 << (len(inputs) - 1).bit_length()
        with torch.cuda.stream(stream):
            outputs = run_batch(key, inputs + inputs[-1:] * (padded_size - len(inputs)))
        return outputs[: len(inputs)]

    return run_padded_batch


@dataclass(frozen=True)
class _RemoteNetworks:
    """An `ImageEncoder`, a `FeatureExtractor` and a `FlowSolver` on a `NetworkServer`."""

    send_request: SendRequest

    def encode_images(self, images: Sequence[NDArray[np.uint8]]) -> NDArray[np.float32]:
        embeddings = self.send_request("crops", None, images) if images else []
        return np.array(embeddings, np.float32).reshape(-1, APPEARANCE_WIDTH)

    def extract_embeddings(self, clips: Sequence[Any]) -> NDArray[np.float32]:
        return np.array(self.send_request("clips", None, clips))

    def stream_flow(
        self, images: Iterable[NDArray], options: tvl1.Options
    ) -> Iterator[NDArray[np.uint8]]:
        images = iter(images)
        previous = list(islice(images, 1))
        while following := list(islice(images, _FLOW_REQUEST_PAIRS)):
            yield from self.send_request("flow", options, previous + following)
            previous = following[-1:]


@dataclass(frozen=True, kw_only=True)
class _RemoteComponents(PipelineComponents):
    send_request: SendRequest

    def run_networks(
        self,
        images: Sequence[NDArray[np.uint8]],
        *,
        motions: Sequence[NDArray[np.int8]] | None = None,
        **options: Any,
    ) -> list[KeyFrameOutputs]:
        key = images[0].shape, bool(motions), tuple(options.items())
        optional_motions: Sequence[NDArray[np.int8] | None] = motions or [None] * len(images)
        inputs = list(zip(images, optional_motions, strict=True))
        return self.send_request("key frames", key, inputs)


_text_scorer_lock = threading.Lock()


def connect_components(
    components: PipelineComponents, send_request: SendRequest, solves_flow: bool
) -> PipelineComponents:
    """Return components whose networks run on a `NetworkServer`. The scorers stay local.

    Args:
        components: The server's model, loaded on the CPU.
        send_request: Reaches the server.
        solves_flow: The server's `solves_flow`.
    """
    remote = _RemoteNetworks(send_request)
    values = {field.name: getattr(components, field.name) for field in fields(PipelineComponents)}
    if components.image_encoder:
        values["image_encoder"] = remote
    if components.clip_type in CLIP_BATCH_SIZES:
        values["feature_extractor"] = remote
    if solves_flow:
        values["stream_flow"] = remote.stream_flow
    if load_text_scorer := components.load_text_scorer:

        def load_text_scorer_once(*labels: tuple[str, ...]) -> Any:
            with _text_scorer_lock:  # Its cache would let every thread load the text encoder.
                return load_text_scorer(*labels)

        values["load_text_scorer"] = load_text_scorer_once
    return _RemoteComponents(send_request=send_request, **values)
