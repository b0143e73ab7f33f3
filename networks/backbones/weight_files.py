"""Locates the files of the pretrained backbones: on the Hugging Face hub, or in a directory."""

import os
from collections.abc import Iterable
from pathlib import Path

from tubeflow.errors import ModelError

DETR_WEIGHTS = "facebook/detr-resnet-50/model.safetensors"
XCLIP_WEIGHTS = "microsoft/xclip-base-patch32/model.safetensors"
XCLIP_TOKENIZER = "microsoft/xclip-base-patch32/tokenizer.json"
VGG16_WEIGHTS = "timm/vgg16.tv_in1k/model.safetensors"
#: The files that the default preset requires.
DEFAULT_BACKBONES = (DETR_WEIGHTS, XCLIP_WEIGHTS, XCLIP_TOKENIZER)
# The shipped weights were trained on the features of exactly these revisions.
_REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "microsoft/xclip-base-patch32": "a2e27a78a2b5d802e894b8a1ef14f3a8ce490963",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}


def fetch_backbone_file(name: str) -> Path:
    """Return the path of a backbone file under `$TUBEFLOW_BACKBONES`, or else in the hub's cache.

    Args:
        name: The file as OWNER/MODEL/FILE.

    Raises:
        ModelError: The file is missing or cannot be downloaded.
    """
    if directory := os.environ.get("TUBEFLOW_BACKBONES"):
        path = Path(directory, name).resolve()
        if not path.is_file():
            raise ModelError(f"{path} is missing. Copy it there, or unset TUBEFLOW_BACKBONES.")
        return path

    from huggingface_hub import errors, hf_hub_download

    model, _, file = name.rpartition("/")
    try:
        return Path(hf_hub_download(model, file, revision=_REVISIONS[model]))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise ModelError(
            f"Cannot download {model} from huggingface.co. Without a connection, set "
            f"TUBEFLOW_BACKBONES to a directory that contains {name}."
        ) from error


def fetch_backbone_files(names: Iterable[str] = DEFAULT_BACKBONES) -> dict[str, Path]:
    """Return the path of each backbone file by name, downloading those that are not cached."""
    return {name: fetch_backbone_file(name) for name in names}
