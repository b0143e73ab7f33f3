"""The options of the networks. Importing this module does not load torch."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

#: Resolved on validation, because workers may have another working directory.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
Sampling = Literal["consecutive", "alternate", "scattered", "segments"]
#: The number of consecutive frames that a TSN stream reads from each segment.
SNIPPET_FRAMES = 5


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class PeopleOptions(_Options):
    """The source of person boxes and their filters. Run time grows with the person count."""

    #: The general person detector, the detector trained on the model's own data, or the part map.
    boxes: Literal["detr", "single-shot", "parts"] = "detr"
    #: Whether the single-shot detector uses flow in addition to appearance.
    motion: bool = True
    #: The minimum score of an actor that the single-shot detector proposes.
    min_actor: float = Field(default=0.1, gt=0, lt=1)
    #: The minimum person score. Raising it removes blurred and occluded people and false positives.
    min_confidence: float = Field(default=0.3, gt=0, lt=1)
    #: The minimum length of a box's longer side, as a fraction of the image's shorter side.
    min_size: float = Field(default=0.12, ge=0, le=1)
    #: The maximum number of people per key frame, ranked by confidence times size.
    max_people: int = Field(default=6, ge=1, le=100)


class NetworkOptions(_Options):
    """The structure of the chained network. `net=light` accepts only `streams` and `fusion`."""

    #: The streams: person-clip streams, fixed descriptors, C3D with 8 or 5 convolutions, or TSN.
    net: Literal["light", "descriptors", "c3d", "c3d-small", "tsn"] = "light"
    #: The cues, in the order of the chain.
    streams: tuple[Literal["pose", "flow", "rgb"], ...] = ("pose", "flow", "rgb")
    fusion: Literal["chain", "concatenation"] = "chain"
    fuse_at: Literal["fc6", "fc7"] = "fc6"
    frames: int = Field(default=16, ge=1, le=256)
    #: How a clip's frames are sampled. One chain is trained per value; classification averages
    #: their scores, and detection uses the first.
    sampling: tuple[Sampling, ...] = ("consecutive",)
    #: The side of a clip, in pixels.
    size: int = Field(default=112, ge=16, le=448)
    #: The channel multiplier of every layer. Values below 1 add batch normalisation.
    width: float = Field(default=1, ge=1 / 64, le=1)
    #: The input side in pixels and the channel multiplier of Fast-Net.
    parts_size: int = Field(default=150, ge=32, le=512)
    parts_width: float = Field(default=1, ge=1 / 64, le=1)
    #: Draw the part maps from the data set's keypoints; read the flow from this directory.
    true_parts: bool = False
    true_flow: AbsolutePath | None = None

    @field_validator("streams", "sampling", mode="before")
    @classmethod
    def _parse_distinct_names(cls, value: Any) -> Any:
        names = _split_names(value)
        if not isinstance(names, list | tuple) or not names or len(set(names)) < len(names):
            raise ValueError("expected one or more distinct names separated by +")
        return names

    @property
    def frame_stack_shape(self) -> tuple[int, int, int]:
        """The shape of one stacked frame before cropping: C3D's 128 x 171 for `size=112`."""
        return round(self.size * 128 / 112), round(self.size * 171 / 112), 7

    @model_validator(mode="after")
    def _validate_options_for_net(self) -> Self:
        changed = self.model_dump(exclude={"net", "streams", "fusion"}, exclude_defaults=True)
        if self.net in ("light", "descriptors") and changed:
            raise ValueError(
                f"network.{next(iter(changed))} does not apply to network.net={self.net}; "
                "use --preset paper"
            )
        if self.frames < SNIPPET_FRAMES and (self.net == "tsn" or "segments" in self.sampling):
            raise ValueError(
                f"network.frames={self.frames} is too small for segments; "
                f"use at least {SNIPPET_FRAMES}"
            )
        return self


class TestingOptions(_Options):
    """The inference options of the full-frame networks."""

    #: 10 for the corners, the centre and their mirror images; 1 for the centre only.
    crops: Literal[1, 10] = 10
    #: The minimum frame score of an action in temporal detection.
    threshold: float = Field(default=0.5, gt=0, lt=1)


class Schedule(_Options):
    """The step count, batch size and optimiser of one training."""

    steps: int = Field(ge=1)
    batch: int = Field(ge=2)
    learning_rate: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    seed: int = Field(default=0, ge=0)
    #: `sgd` has a momentum of 0.9.
    optimiser: Literal["adamw", "sgd"] = "adamw"
    #: The steps after which the learning rate is divided by 10. Empty: warm-up and cosine decay.
    drops: tuple[int, ...] = ()

    @field_validator("drops", mode="before")
    @classmethod
    def _parse_drop_steps(cls, value: Any) -> Any:
        return [value] if isinstance(value, int) else _split_names(value)


class TrainingOptions(Schedule):
    """The schedule of the chained network, and of the single-shot detector."""

    steps: int = Field(default=2500, ge=1)
    #: The detector's step count. The default is `steps`.
    detector_steps: int | None = Field(default=None, ge=1)
    batch: int = Field(default=32, ge=2)
    learning_rate: float = Field(default=3e-3, gt=0)
    weight_decay: float = Field(default=0.05, ge=0)
    #: C3D weights, such as Sports-1M's, that initialise every stream.
    start_from: AbsolutePath | None = None
    #: The number of data-parallel processes of a full-frame chain. The default is one per GPU.
    processes: int | None = Field(default=None, ge=1, le=64)


class PartsOptions(Schedule):
    """Fast-Net's schedule, and the directories of additional keypoint data sets."""

    steps: int = Field(default=20_000, ge=1)
    batch: int = Field(default=16, ge=2)
    learning_rate: float = Field(default=2e-4, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    jhmdb: AbsolutePath | None = None
    mpii: AbsolutePath | None = None
    lsp: AbsolutePath | None = None
    ntu: AbsolutePath | None = None
    #: A model directory whose Fast-Net is reused without training.
    model: AbsolutePath | None = None


def _split_names(value: Any) -> Any:
    return [name.strip() for name in value.split("+")] if isinstance(value, str) else value
