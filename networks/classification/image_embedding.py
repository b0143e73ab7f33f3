"""Image embeddings of person crops, the input of the RGB stream and of text scoring."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tubeflow.networks.backbones.xclip_image import CROP_SIZE, XClipImageEncoder
from tubeflow.networks.batch_executor import BatchExecutor, enter_inference_mode
from tubeflow.networks.classification.embedding_layout import APPEARANCE_WIDTH


@dataclass(frozen=True)
class CropEncoder:
    """An `ImageEncoder` on X-CLIP. The weights are loaded when the first image is encoded."""

    weights_path: Path
    executor: BatchExecutor
    device: torch.device

    @cached_property
    def _backbone(self) -> XClipImageEncoder:
        return XClipImageEncoder(self.weights_path, self.device)

    def encode_images(self, images: Sequence[NDArray[np.uint8]]) -> NDArray[np.float32]:
        """Return embeddings (N, APPEARANCE_WIDTH) of RGB images of any sizes."""

        def encode_batch(rows: slice) -> Iterable[NDArray[np.float32]]:
            return self._backbone(_resize_images(images[rows], self.device)).float().cpu().numpy()

        with enter_inference_mode(self.device):
            embeddings = self.executor.map_batches(encode_batch, len(images))
        return np.array(embeddings, np.float32).reshape(-1, APPEARANCE_WIDTH)


def _resize_images(images: Sequence[NDArray[np.uint8]], device: torch.device) -> Tensor:
    """Return uint8 (N, CROP_SIZE, CROP_SIZE, 3) on `device`, with one transfer for all images."""
    pixels = torch.from_numpy(np.concatenate([image.ravel() for image in images])).to(device)
    if all(image.shape[:2] == (CROP_SIZE, CROP_SIZE) for image in images):
        return pixels.view(-1, CROP_SIZE, CROP_SIZE, 3)
    if device.type != "cpu":  # Only the CPU has a bicubic kernel for uint8.
        pixels = pixels.float()
    resized = torch.cat(
        [
            F.interpolate(
                x.view(1, *image.shape).permute(0, 3, 1, 2), CROP_SIZE, mode="bicubic",
                antialias=True,
            )
            for image, x in zip(images, pixels.split([image.size for image in images]), strict=True)
        ]
    )  # fmt: skip
    return resized.clamp_(0, 255).round_().byte().permute(0, 2, 3, 1)
