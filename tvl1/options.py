"""The solver's options and presets."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

_CountsPerLevel = Annotated[
    tuple[Annotated[int, Field(ge=0, le=10_000)], ...],
    Field(min_length=1),
    BeforeValidator(lambda value: (value,) if isinstance(value, int | str) else value),
]


class Options(BaseModel):
    """Options of the TV-L1 solver. The defaults are the `default` preset.

    `warps` and `iterations` take one count, or one per pyramid level, starting at the finest.
    The last count applies to all remaining levels, and always to the coarsest.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: Literal["coupled", "opencv"] = "coupled"
    """`opencv` follows DualTVL1 step by step; `coupled` needs far fewer iterations."""
    data_weight: float = Field(default=0.15, ge=1e-3, le=100)
    """Lambda, the weight of the data term. Higher smooths less."""
    theta: float = Field(default=0.25, ge=1e-3, le=100)
    """The coupling parameter. Higher gives larger steps and a less accurate solution."""
    tau: float = Field(default=0.25, gt=0, le=0.25)
    """The dual step size. Lower converges more slowly."""
    scales: int = Field(default=10, ge=1, le=100)
    """Maximum number of pyramid levels, each at least 16 pixels per side."""
    scale_step: float = Field(default=0.5, ge=0.25, le=0.95)
    """The size of each level relative to the next finer one."""
    warps: _CountsPerLevel = (2, 3, 4)
    """Linearisations per level. A level with 0 only upsamples the coarser level's flow."""
    iterations: _CountsPerLevel = (10, 12, 16)
    """Maximum number of iterations after each warp."""
    tolerance: float = Field(default=0, ge=0, le=100)
    """The root mean square update, in pixels, at which iteration stops. 0 disables the test."""
    still_threshold: float = Field(default=0, ge=0, le=255)
    """With `coupled`, the two finest levels skip tiles that have almost no flow on the coarser
    level and at most this root mean square frame difference, in grey levels. 0 skips none."""

    @field_validator("warps", "iterations")
    @classmethod
    def _validate_coarsest_count(cls, counts: tuple[int, ...]) -> tuple[int, ...]:
        if counts[-1] == 0:
            raise ValueError(f"the last count (the coarsest level's) must be at least 1: {counts}")
        return counts

    @model_validator(mode="after")
    def _validate_still_threshold(self) -> "Options":
        if self.still_threshold and self.method != "coupled":
            raise ValueError(f"still_threshold requires method 'coupled', not {self.method!r}")
        return self


PRESETS = {
    "default": Options(),
    "fast": Options(warps=(0, 3, 4), iterations=(12,)),
    "opencv": Options(
        method="opencv",
        theta=0.3,
        scales=5,
        scale_step=0.8,
        warps=(5,),
        iterations=(300,),
        tolerance=0.01,
    ),
}
