"""A model's metadata and digests. Importing this module does not load torch."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json
from safetensors import SafetensorError, deserialize

from tubeflow.errors import ModelError
from tubeflow.networks.options import NetworkOptions

MODEL_FORMAT = 2
#: The format of a model with `added_labels`, which earlier versions must refuse.
FINETUNED_MODEL_FORMAT = 3
CARD_FILE = "card.json"
SEGMENTER_FILE = "segmenter.safetensors"
SCORER_FILE = "scorer.safetensors"
FEW_SHOT_FILE = "few_shot.safetensors"
_SHIPPED_MODELS_DIRECTORY = Path(__file__).parents[1] / "models"

# Stores record the digests, so changing either constant invalidates every stored result.
_SEGMENTER_DIGEST_PREFIX = b"\x02"
# These options are always hashed, in this order. Any other is hashed unless it has its default.
_HASHED_NETWORK_OPTIONS = (
    "net", "streams", "fusion", "fuse_at", "frames", "sampling", "size", "width", "parts_size",
    "parts_width", "true_parts", "true_flow",
)  # fmt: skip
# Raise it when a change of the code makes stored embeddings unfit for the models' heads.
_FEATURE_VERSION = 1


class ModelCard(BaseModel):
    """The contents of a model directory's card.json."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    directory: Path = Field(exclude=True)
    format: int = MODEL_FORMAT
    name: str
    labels: tuple[str, ...] = Field(min_length=1)
    #: The last of `labels`, which `tubeflow finetune` added and `FEW_SHOT_FILE` scores.
    added_labels: tuple[str, ...] = Field(default=(), exclude_if=lambda labels: not labels)
    network: NetworkOptions = NetworkOptions.model_validate({})
    #: KEY=VALUE overrides that apply to every run with this model, before the user's.
    settings: tuple[str, ...] = ()
    #: The data set, split and schedule of the training. Informational only.
    training: dict[str, Any]
    #: The name and fingerprint of every video that any of the weights were trained on.
    trained_on: dict[str, str]

    @model_validator(mode="after")
    def _validate_added_labels(self) -> Self:
        if not self.base_labels or self.base_labels + self.added_labels != self.labels:
            raise ValueError("labels must be the base model's labels, followed by added_labels")
        return self

    @property
    def base_labels(self) -> tuple[str, ...]:
        """The labels that `SCORER_FILE` scores."""
        return self.labels[: len(self.labels) - len(self.added_labels)]

    @cached_property
    def segmenter_digest(self) -> str:
        """A digest of everything in the model that affects part maps."""
        return _hash_file(_SEGMENTER_DIGEST_PREFIX, self.directory / SEGMENTER_FILE)

    @cached_property
    def digest(self) -> str:
        """A digest of everything in the model that affects detections."""
        values = json.loads(self.network.model_dump_json())
        non_default_names = sorted(self.network.model_dump(exclude_defaults=True))
        options = {name: values[name] for name in (*_HASHED_NETWORK_OPTIONS, *non_default_names)}
        prefix = repr((self.segmenter_digest, self.labels, to_json(options).decode()))
        if self.added_labels:
            prefix = _hash_file(prefix.encode(), self.directory / FEW_SHOT_FILE)
        return _hash_file(prefix.encode(), self.directory / SCORER_FILE)

    @cached_property
    def feature_digest(self) -> str:
        """A digest of everything in the model that affects tracks and embeddings.

        Raises:
            ModelError: The scorer's weights are corrupt.
        """
        network, inputs = self.network, [self.segmenter_digest]
        if network.net == "light":
            # The RGB stream only standardises a stored embedding, so it belongs to the head.
            streams = {
                f"chain.streams.{index}.": name
                for index, name in enumerate(network.streams)
                if name != "rgb"
            }
            prefixes = ("single_shot.", "boxes.", *streams)
            inputs += [*streams.values(), *_hash_tensors(self.directory / SCORER_FILE, prefixes)]
        elif network.net != "descriptors":
            inputs.append(self.digest)
        text = repr((_FEATURE_VERSION, network.net, inputs))
        return hashlib.sha256(text.encode()).hexdigest()[:24]


def list_shipped_models() -> list[str]:
    """Return the sorted names of the models in the package."""
    return sorted(path.parent.name for path in _SHIPPED_MODELS_DIRECTORY.glob(f"*/{CARD_FILE}"))


def read_card(model: str | Path) -> ModelCard:
    """Read the card of a shipped model, given its name, or of a model directory.

    Raises:
        ModelError: A file of the model is missing, or the card is invalid or of another format.
    """
    shipped_names = list_shipped_models()
    directory = Path(model).expanduser().resolve()
    if model in shipped_names:
        directory = _SHIPPED_MODELS_DIRECTORY / model
    for name in (CARD_FILE, SEGMENTER_FILE, SCORER_FILE):
        if not (directory / name).is_file():
            raise ModelError(
                f"{str(model)!r} is neither a shipped model ({', '.join(shipped_names)}) nor a "
                f"directory written by `tubeflow train`: {directory / name} does not exist."
            )
    path = directory / CARD_FILE
    try:
        fields = dict(json.loads(path.read_bytes()))
        card_format = fields.get("format", MODEL_FORMAT)
        is_readable = MODEL_FORMAT <= card_format <= FINETUNED_MODEL_FORMAT
        card = ModelCard(**fields, directory=directory) if is_readable else None
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is invalid. Copy or train the model again.") from error
    if card is None:
        is_older = card_format < MODEL_FORMAT
        remedy = "an older tubeflow. Train it again" if is_older else "a newer tubeflow. Upgrade"
        raise ModelError(
            f"{directory} has model format {card_format}, expected {MODEL_FORMAT} or "
            f"{FINETUNED_MODEL_FORMAT}: it was written by {remedy}."
        )
    if card.added_labels and not (directory / FEW_SHOT_FILE).is_file():
        raise ModelError(f"{directory / FEW_SHOT_FILE} does not exist. Copy the model again.")
    return card


def _hash_file(prefix: bytes, path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(prefix)).hexdigest()[:24]


def _hash_tensors(path: Path, prefixes: tuple[str, ...]) -> list[str]:
    """Return a digest of the tensors under each name prefix, which is itself not hashed."""
    try:
        tensors = dict(deserialize(path.read_bytes()))
    except SafetensorError as error:
        raise ModelError(f"{path} is corrupt. Copy or train the model again.") from error
    digests = []
    for prefix in prefixes:
        digest = hashlib.sha256()
        for name in sorted(name for name in tensors if name.startswith(prefix)):
            digest.update(name.removeprefix(prefix).encode() + tensors[name]["data"])
        digests.append(digest.hexdigest())
    return digests
