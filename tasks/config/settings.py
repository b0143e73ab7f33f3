"""The settings of a run as one frozen type, and the parser of their KEY=VALUE overrides."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

import ojla
import tvl1
from tubeflow.errors import ConfigurationError
from tubeflow.networks.options import (
    NetworkOptions,
    PartsOptions,
    PeopleOptions,
    TestingOptions,
    TrainingOptions,
)

_GROUP_PRESETS: dict[str, Mapping[str, Any]] = {"flow": tvl1.PRESETS, "link": ojla.PRESETS}


class Settings(BaseModel):
    """The options of each stage, and of the run itself."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    flow: tvl1.Options = tvl1.Options()
    people: PeopleOptions = PeopleOptions.model_validate({})
    link: ojla.Options = ojla.Options()
    network: NetworkOptions = NetworkOptions.model_validate({})
    training: TrainingOptions = TrainingOptions.model_validate({})
    parts: PartsOptions = PartsOptions.model_validate({})
    testing: TestingOptions = TestingOptions.model_validate({})
    decoder: Literal["pyav", "decord"] = "pyav"
    #: Whether flow and part maps are cached in the store, for reuse by another classifier.
    keep_cues: bool = True
    #: The budget of cached cues, in gigabytes. It does not apply to those of `extract`.
    max_cues_gb: float = Field(default=10, ge=0)
    #: The timeout, in seconds, for a video that reports no progress.
    stall_s: float = Field(default=300, gt=0, le=1e6)

    @classmethod
    def parse_overrides(cls, setting_overrides: Iterable[str] = ()) -> Self:
        """Apply overrides to the defaults, in order.

        Args:
            setting_overrides: KEY=VALUE strings, such as `link=paper`, `keep_cues=false`,
                `link.gate_px=none` or `flow.warps=2,3,4`.

        Raises:
            ConfigurationError: A key or preset is unknown, or a value is invalid.
        """
        values = cls().model_dump()
        for override in merge_overrides(setting_overrides):
            key, text = override.split("=", 1)
            group_name, _, name = key.rpartition(".")
            group = values.get(group_name) if group_name else values
            if not isinstance(group, dict) or name not in group:
                valid_names = ", ".join(group if isinstance(group, dict) else values)
                raise ConfigurationError(f"Unknown setting {key!r}. Choose from {valid_names}.")
            if key in _GROUP_PRESETS:
                group[name] = _get_preset_values(key, text)
            else:
                group[name] = _parse_value(text, is_sequence=isinstance(group[name], tuple))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            key = ".".join(part for part in details["loc"] if isinstance(part, str))
            reason = details["msg"].removeprefix("Value error, ").rstrip(".")
            # A validator of a whole group receives the group, and names the value itself.
            value = "" if isinstance(details["input"], dict) else f"; got {details['input']!r}"
            raise ConfigurationError(f"Invalid value for {key}: {reason}{value}.") from None


def merge_overrides(setting_overrides: Iterable[str]) -> list[str]:
    """Drop the overrides that later ones supersede.

    Args:
        setting_overrides: KEY=VALUE strings. A preset (`link=paper`) resets the earlier overrides
            of its group, and `KEY=` resets those of KEY.

    Returns:
        The effective overrides, in order.

    Raises:
        ConfigurationError: An override has no `=`.
    """
    merged: dict[str, str] = {}
    for override in setting_overrides:
        key, separator, text = (part.strip() for part in override.partition("="))
        if not separator:
            raise ConfigurationError(
                f"The setting {key!r} has no value. Write KEY=VALUE, such as link=paper."
            )
        merged = {k: v for k, v in merged.items() if k != key and not k.startswith(f"{key}.")}
        if text:
            merged[key] = text
    return [f"{key}={text}" for key, text in merged.items()]


def add_keep_cues_override(
    setting_overrides: list[str] | None, keep_cues: bool | None
) -> list[str]:
    """Return the overrides, followed by one for `keep_cues` unless that is None."""
    return [*(setting_overrides or ()), *([] if keep_cues is None else [f"keep_cues={keep_cues}"])]


def _get_preset_values(group_name: str, preset: str) -> dict[str, Any]:
    presets = _GROUP_PRESETS[group_name]
    if preset not in presets:
        raise ConfigurationError(
            f"Unknown {group_name} preset {preset!r}. Choose from {', '.join(presets)}."
        )
    return TypeAdapter(Any).dump_python(presets[preset])


def _parse_value(text: str, is_sequence: bool) -> Any:
    """Parse JSON, `none`, or a sequence's comma-separated items. Other text stays a string."""
    if text.lower() == "none":
        return None
    try:
        return json.loads(text)
    except ValueError:
        return [item.strip() for item in text.split(",")] if is_sequence and "," in text else text
