"""A disk cache of DETR's feature pyramids, quantized to 8 bits, for training."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from tubeflow.networks.backbones.detr import Detr, Pyramid

# Increment when the tensor names or the quantization of a cached pyramid change.
_CACHE_VERSION = 1


def cache_pyramids(images: Tensor, detr: Detr, directory: Path) -> list[Path]:
    """Write the pyramid of each uint8 image (B, H, W, 3) to `directory`, unless it is cached.

    Returns:
        One path per image. Its name hashes the pixels, the backbone's weights and the precision.
    """
    prefix = repr((_CACHE_VERSION, detr.digest, tuple(images.shape[1:]))).encode()
    names = [hashlib.sha256(prefix + image.numpy().tobytes()) for image in images]
    paths = [directory / f"{name.hexdigest()[:32]}.safetensors" for name in names]
    if new := [index for index, path in enumerate(paths) if not path.exists()]:
        directory.mkdir(parents=True, exist_ok=True)
        for index, *levels in zip(new, *detr.compute_pyramid(images[new]), strict=True):
            partial = paths[index].with_suffix(f".{os.getpid()}.partial")
            partial.write_bytes(save(_quantize_levels(levels)))
            partial.replace(paths[index])
    return paths


def read_pyramids(paths: Sequence[Path], device: torch.device) -> Pyramid:
    """Read cached pyramids as one batch, padding smaller ones on the right and at the bottom."""
    files = [load_file(path) for path in paths]
    levels = []
    for name in Pyramid._fields:
        counts = stack_padded([file[name] for file in files], 0).to(device)
        scales = torch.stack([file[f"{name} scale"] for file in files], 1).to(device)
        low, step = scales[:, :, None, None]
        levels.append(counts.float().mul_(step).add_(low).permute(0, 3, 1, 2))
    return Pyramid(*levels)


def stack_padded(maps: Sequence[Tensor], fill: int) -> Tensor:
    """Stack maps (H, W, C) of different sizes, padding them with `fill`."""
    batch = maps[0].new_full(
        (len(maps), *map(max, zip(*(x.shape for x in maps), strict=True))), fill
    )
    for slot, x in zip(batch, maps, strict=True):
        slot[: x.shape[0], : x.shape[1]] = x
    return batch


def _quantize_levels(levels: Sequence[Tensor]) -> dict[str, Tensor]:
    arrays = {}
    for name, level in zip(Pyramid._fields, levels, strict=True):
        cells = level.permute(1, 2, 0).float().cpu()
        low = cells.amin((0, 1))
        step = (cells.amax((0, 1)) - low).clamp(min=1e-6) / 255
        arrays[name] = ((cells - low) / step).round_().byte().contiguous()
        arrays[f"{name} scale"] = torch.stack([low, step])
    return arrays
