"""Cache keys, which change exactly when the inputs of a stage change.

To add an option, give it a default that reproduces the earlier results. Nothing here changes: a
field that HASHED_FIELDS does not list enters a key only while it differs from its default.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python


def _map_fields(unchanged_names: str = "", **stored_names: str) -> dict[str, str]:
    return {name: name for name in unchanged_names.split()} | stored_names


_SCHEDULE_FIELDS = "steps batch learning_rate weight_decay seed optimiser drops"

#: For each "top-level package.class name", the fields that are always hashed, as
#: {attribute: name in the key}. Existing stores depend on the names in the key: when an attribute
#: or a class is renamed, change only the left side. Never list a new field.
HASHED_FIELDS: Mapping[str, Mapping[str, str]] = {
    "tubeflow.Labels": _map_fields(trained_labels="trained", text_labels="named"),
    "tubeflow.Numbering": _map_fields(method="by", frame_count="frames"),
    "tubeflow.SamplingGrid": _map_fields("width height step"),
    "tubeflow.PeopleOptions": _map_fields(
        "boxes motion min_actor min_confidence min_size max_people"
    ),
    "tubeflow.NetworkOptions": _map_fields(
        "net streams fusion fuse_at frames sampling size width parts_size parts_width true_parts "
        "true_flow"
    ),
    "tubeflow.TestingOptions": _map_fields("crops threshold"),
    "tubeflow.Schedule": _map_fields(_SCHEDULE_FIELDS),
    "tubeflow.TrainingOptions": _map_fields(
        f"{_SCHEDULE_FIELDS} detector_steps start_from processes"
    ),
    "tubeflow.PartsOptions": _map_fields(f"{_SCHEDULE_FIELDS} jhmdb mpii lsp ntu model"),
    "tubeflow.Settings": _map_fields(
        "flow people link network training parts testing decoder keep_cues stall_s"
    ),
    "tvl1.Options": _map_fields(
        "method data_weight theta tau scales scale_step warps iterations tolerance"
    ),
    "ojla.Options": _map_fields(
        "labels label_threshold no_action_weight doubt_weight doubt_scale window_s potts backdate "
        "gate_px gate_iou steady_iou slack velocity_s average_window label_weight miss_cost "
        "precedence m_best temperature start_score start_iou patience_s shortest_s evidence_s "
        "longest_s smoothing_s fixed_fps"
    ),
}


def compute_cache_key(*inputs: object) -> str:
    """Hash the inputs of a stage.

    Args:
        inputs: JSON values, paths, data classes and pydantic models, at any depth of lists,
            tuples and mappings. Every field of a class outside HASHED_FIELDS is hashed.

    Returns:
        16 hexadecimal digits.
    """
    text = json.dumps(_select_hashed_fields(inputs, to_jsonable_python(inputs)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _select_hashed_fields(value: Any, serialized: Any) -> Any:
    """Apply HASHED_FIELDS to `serialized`, the JSON form of `value`, at every depth."""
    if isinstance(value, list | tuple):
        return list(map(_select_hashed_fields, value, serialized))
    if not isinstance(serialized, dict):
        return serialized
    if isinstance(value, Mapping):
        items = map(_select_hashed_fields, value.values(), serialized.values())
        return dict(zip(serialized, items, strict=True))
    stored_names, defaults = _get_hashing_rules(value.__class__)
    return {
        stored_names.get(name, name): _select_hashed_fields(getattr(value, name), serialized[name])
        for name in serialized
        if name not in defaults or getattr(value, name) != defaults[name]
    }


@cache
def _get_hashing_rules(class_: type) -> tuple[Mapping[str, str], dict[str, Any]]:
    """Return the class's entry in HASHED_FIELDS, and the defaults of the fields added since."""
    for base in class_.__mro__:
        if stored_names := HASHED_FIELDS.get(f"{base.__module__.split('.')[0]}.{base.__name__}"):
            defaults = _get_field_defaults(class_)
            return stored_names, {name: defaults[name] for name in defaults.keys() - stored_names}
    return {}, {}


def _get_field_defaults(class_: type[Any]) -> dict[str, Any]:
    """Return each field's default. A required field has a sentinel, which equals no value."""
    if issubclass(class_, BaseModel):
        return {
            name: field.get_default(call_default_factory=True)
            for name, field in class_.model_fields.items()
        }
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(class_)
    }
