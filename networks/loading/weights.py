"""Network weights as safetensors files. The tensor keys are the modules' attribute names."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from tubeflow.errors import ModelError


def save_weights(module: nn.Module, path: Path) -> None:
    """Write the module's parameters and buffers to `path`."""
    path.write_bytes(save({name: x.contiguous() for name, x in module.state_dict().items()}))


def load_weights[Module: nn.Module](module: Module, path: Path) -> Module:
    """Load `path` into the module, and return it in evaluation mode.

    Raises:
        ModelError: The file is corrupt, or a tensor is missing or has another shape.
    """
    try:
        module.load_state_dict(load_file(path))
    except (RuntimeError, SafetensorError) as error:
        reason = str(error).splitlines()[-1].strip().rstrip(".")
        raise ModelError(
            f"{path} does not match the network: {reason}. Copy or train the model again."
        ) from error
    return module.eval()
