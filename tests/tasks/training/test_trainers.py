from typing import get_args

from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.networks.options import NetworkOptions
from tubeflow.tasks.training import cache_keys
from tubeflow.tasks.training.trainers import TRAINERS


def test_every_architecture_has_a_trainer():
    nets = get_args(NetworkOptions.model_fields["net"].annotation)
    architectures = [get_architecture(NetworkOptions(net=net)) for net in nets]
    assert {x.name for x in architectures if "training" in x.capabilities} == set(TRAINERS)


def test_cache_version_changes_training_keys(monkeypatch):
    key = cache_keys.compute_training_key("video")
    assert cache_keys.compute_training_key("video") == key
    monkeypatch.setattr(cache_keys, "TRAINING_CACHE_VERSION", cache_keys.TRAINING_CACHE_VERSION + 1)
    assert cache_keys.compute_training_key("video") != key
