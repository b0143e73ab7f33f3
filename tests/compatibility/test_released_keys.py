"""Keys and digests that commit d8184c3 computed. If one changes, users' results become stale."""

import pytest

import ojla
import tvl1
from tubeflow.networks import options
from tubeflow.networks.loading.model_card import read_card
from tubeflow.storage.store import Store
from tubeflow.storage.store.cache_keys import compute_cache_key
from tubeflow.storage.video import Numbering, compute_fingerprint
from tubeflow.tasks.config.labels import Labels, RequestedLabels
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.preprocessing.frame_sampling import SamplingGrid


@pytest.mark.parametrize(
    ("expected_key", "value"),
    [
        ("70d1f6ed233550ec", Labels(("golf", "walk"), ("juggling",))),
        ("0531eff2a59ba03b", Numbering()),
        ("37c5f2f4235dae9a", Numbering("timestamps", 90)),
        ("d5285e8c40695df1", SamplingGrid(320, 240, 1)),
        ("5aeb19d95846240d", tvl1.Options()),
        ("55fcc42ab25b7045", tvl1.PRESETS["fast"]),
        ("2190f37eb78a787c", tvl1.PRESETS["opencv"]),
        ("6b761b29f3e2324d", ojla.Options()),
        ("0d9ecce596d8b111", ojla.PRESETS["paper"]),
        ("b517264f729a3f11", options.PeopleOptions()),
        ("c844920eb2ffefc7", options.NetworkOptions()),
        ("b849b6d2b0c9842f", options.TestingOptions()),
        ("2f397e933f309cd6", options.TrainingOptions()),
        ("3c8ae5f483c7ed16", options.PartsOptions()),
        ("47b6ccba69fc8368", Settings.parse_overrides([])),
    ],
)
def test_option_keys_are_unchanged(expected_key, value):
    assert compute_cache_key(value) == expected_key


@pytest.mark.parametrize(
    ("preset", "digest", "segmenter_digest"),
    [
        ("default", "696b1709e64af102c3bc862b", "e3d6d987a1667010c8ffa0d9"),
        ("paper", "88cb691106f571c423eea748", "04ca089fcc20e3cfa1f91bd5"),
    ],
)
def test_model_digests_are_unchanged(model_directory, digest, segmenter_digest):
    card = read_card(model_directory)
    assert (card.digest, card.segmenter_digest) == (digest, segmenter_digest)


def test_fingerprint_is_unchanged(release_directory):
    fingerprint = compute_fingerprint(release_directory / "videos/clip.mp4")
    assert fingerprint == "010434370aca5a84fe715f1311bd4a12"


@pytest.mark.parametrize(
    ("preset", "labels", "expected_key"),
    [
        ("default", None, "8d02faf5a8d1ae15"),
        ("default", "juggling", "640e6279b095e658"),
        ("paper", None, "81032dc9e7a5eb79"),
    ],
)
def test_detections_key_with_default_settings_is_unchanged(
    store_directory, model_directory, labels, expected_key
):
    run_config = RunConfig.load_for_model(model_directory, [], RequestedLabels.parse_labels(labels))
    record = Store(store_directory).records["clip.mp4"]
    assert run_config.compute_detections_key(record) == expected_key


@pytest.mark.parametrize(
    ("preset", "detections_key", "tubes_key"),
    [
        ("default", "fd9ebaec87c26b01", "4524e24e407a55bd"),
        ("paper", "037170dbf0fa6b8b", "3b0ea238a7fd1087"),
    ],
)
def test_keys_with_stored_settings_are_unchanged(
    store_directory, model_directory, detections_key, tubes_key
):
    store = Store(store_directory)
    run_config = RunConfig.load_for_store(store, str(model_directory), [], replace=False)
    assert run_config.compute_detections_key(store.records["clip.mp4"]) == detections_key
    assert run_config.tubes_key == tubes_key
    assert run_config.compute_failure_key(store.records["empty.mp4"]) == "04136654a4ae9802"
