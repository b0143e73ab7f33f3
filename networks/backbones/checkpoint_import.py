"""Imports third-party C3D and VGG-16 checkpoints, matching layers by order instead of name."""

import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from tubeflow.errors import ModelError


class Layer(NamedTuple):
    name: str
    weight: Tensor
    bias: Tensor


def read_layers(path: Path) -> list[Layer]:
    """Read a checkpoint's convolutions and then its linear layers, each sorted by name.

    That is the order of the network for `conv3a` and `fc6`, for `features.6` and `classifier.0`,
    and for MMAction2's and timm's names. No code in the file is run.

    Raises:
        ModelError: The file is not a state dictionary.
    """
    try:
        if path.suffix == ".safetensors":
            tensors = load_file(path)
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        tensors = tensors.get("state_dict", tensors)  # type: ignore[assignment]
    except (
        pickle.UnpicklingError,
        SafetensorError,
        RuntimeError,
        EOFError,
        AttributeError,
        KeyError,
    ) as error:
        raise ModelError(
            f"{path} is not a file of plain weights. Save the network's state_dict alone."
        ) from error
    layers = [
        Layer(stem, weight, tensors.get(f"{stem}.bias", torch.zeros(len(weight))))
        for name, weight in tensors.items()
        if (stem := name.removesuffix(".weight")) != name and weight.ndim > 1
    ]

    def place(layer: Layer) -> tuple:
        pieces = re.split(r"(\d+)", layer.name)
        return layer.weight.ndim == 2, [int(p) if p.isdigit() else p for p in pieces]

    return sorted(layers, key=place)


@torch.no_grad()
def copy_layers(path: Path, layers: Sequence[Layer], modules: dict[str, nn.Module]) -> None:
    """Load the `layers` of the checkpoint at `path` into `modules`, in order.

    A linear module also accepts the weights of the equivalent convolution.

    Raises:
        ModelError: The checkpoint has too few layers, or a layer has the wrong shape.
    """
    if len(layers) < len(modules):
        raise ModelError(f"{path} ends before the layer {list(modules)[len(layers)]}.")
    for layer, (name, module) in zip(layers, modules.items(), strict=False):
        weight = layer.weight.flatten(1) if isinstance(module, nn.Linear) else layer.weight
        if weight.shape != (shape := module.get_parameter("weight").shape):
            raise ModelError(
                f"{path} does not match the network: layer {layer.name} has shape "
                f"{tuple(layer.weight.shape)}, but {name} requires {tuple(shape)}."
            )
        module.load_state_dict({"weight": weight, "bias": layer.bias})
