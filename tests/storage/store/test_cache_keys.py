"""Adding a field must not change a key. The literal keys are in tests/compatibility."""

from dataclasses import dataclass, field, make_dataclass

import pytest
from pydantic import Field, create_model

import ojla
import tvl1
from tubeflow.networks import options
from tubeflow.storage.store.cache_keys import HASHED_FIELDS, compute_cache_key
from tubeflow.storage.video import Numbering
from tubeflow.tasks.config.labels import Labels
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.preprocessing.frame_sampling import SamplingGrid

HASHED_INSTANCES = [
    Labels(("run",)), Numbering(), SamplingGrid(320, 240, 1), Settings(), tvl1.Options(),
    ojla.Options(), options.PeopleOptions(), options.NetworkOptions(net="c3d"),
    options.TestingOptions(), options.TrainingOptions(), options.PartsOptions(),
    options.Schedule(steps=1, batch=2, learning_rate=0.1, weight_decay=0),
]  # fmt: skip


def get_class_name(instance):
    return f"{type(instance).__module__.split('.')[0]}.{type(instance).__name__}"


def add_fields(instance, **values):
    """Copy `instance` to a later version of its class, which has two more fields."""
    base = type(instance)
    if hasattr(base, "model_fields"):
        extended = create_model(
            base.__name__, __base__=base, __module__=base.__module__,
            gain=(float, 1.0), ratios=(tuple[int, ...], Field(default_factory=lambda: (1, 2))),
        )  # fmt: skip
    else:
        new_fields = [
            ("gain", float, 1.0),
            ("ratios", tuple[int, ...], field(default_factory=lambda: (1, 2))),
        ]
        # Without validation, which may restrict the types of fields.
        extended = make_dataclass(
            base.__name__, new_fields, bases=(base,), frozen=True, module=base.__module__,
            namespace={"__post_init__": lambda self: None},
        )  # fmt: skip
    return extended(**vars(instance), **values)


def test_hashed_fields_name_existing_classes_and_attributes():
    assert set(HASHED_FIELDS) == set(map(get_class_name, HASHED_INSTANCES))
    for instance in HASHED_INSTANCES:
        assert HASHED_FIELDS[get_class_name(instance)].keys() <= vars(instance).keys()


@pytest.mark.parametrize("instance", HASHED_INSTANCES, ids=get_class_name)
def test_added_field_is_hashed_only_when_it_differs_from_its_default(instance):
    key = compute_cache_key(instance)
    assert compute_cache_key(add_fields(instance)) == key
    assert compute_cache_key(add_fields(instance, gain=1.0, ratios=(1, 2))) == key
    changes = [{"gain": 2.0}, {"gain": 0.0}, {"ratios": (2, 1)}]
    changed_keys = {compute_cache_key(add_fields(instance, **change)) for change in changes}
    assert len(changed_keys - {key}) == len(changes)


@dataclass
class Job:
    inputs: object
    retry_count: int = 0


def test_added_field_is_omitted_at_any_depth():
    def compute_nested_key(numbering):
        return compute_cache_key("a", [{"job": Job((1, numbering))}])

    key = compute_nested_key(Numbering())
    assert compute_nested_key(add_fields(Numbering())) == key
    assert compute_nested_key(add_fields(Numbering(), gain=2.0)) != key


def test_listed_fields_are_hashed_under_stored_names_even_at_their_defaults():
    assert compute_cache_key(Numbering()) == compute_cache_key({"by": "decoded", "frames": None})
    assert compute_cache_key(Labels(("a",))) == compute_cache_key({"trained": ["a"], "named": []})


def test_every_field_of_an_unlisted_class_is_hashed():
    assert compute_cache_key(Job("a")) == compute_cache_key({"inputs": "a", "retry_count": 0})
