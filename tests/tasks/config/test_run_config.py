from dataclasses import replace

import pytest

from tubeflow.networks.options import NetworkOptions
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.tasks.config.labels import RequestedLabels
from tubeflow.tasks.config.run_config import RunConfig, index_records_by_key
from tubeflow.tasks.config.settings import Settings

RECORD = VideoRecord("a", fingerprint="f" * 32, frames=30)
# The keys that version 0.2.0 computes for RECORD with the model jhmdb.
DEFAULT_KEY, ONE_CROP_KEY, TEXT_LABEL_KEY = (
    "218cbbeec72a4374",
    "0a1bdeb44d96e062",
    "df40f74b5a3164a4",
)
TUBES_KEY, FAILURE_KEY = "b4e28c2c23486138", "c8340dcbaaaa71a7"


@pytest.fixture(scope="module")
def config():
    return RunConfig.load_for_model("jhmdb", [])


def build_record(config, frame_count, key_limit=None):
    record = replace(RECORD, frames=frame_count, tubes_key=config.tubes_key)
    record = replace(record, tracks_key=config.compute_tracks_key(record, key_limit))
    return replace(record, detections_key=config.compute_detections_key(record))


def test_keys_equal_those_of_version_0_2_0(config):
    assert config.compute_detections_key(RECORD) == DEFAULT_KEY
    assert (config.tubes_key, config.compute_failure_key(RECORD)) == (TUBES_KEY, FAILURE_KEY)
    text_config = RunConfig.load_for_model("jhmdb", [], RequestedLabels.parse_labels("fly"))
    assert text_config.compute_detections_key(RECORD) == TEXT_LABEL_KEY


def test_key_of_detections_does_not_depend_on_the_presence_of_tracks(config):
    assert build_record(config, 30).detections_key == DEFAULT_KEY


@pytest.mark.parametrize(
    ("frame_limit", "expected"), [(None, "none"), (40, "none"), (30, "none"), (20, "detect")]
)
def test_complete_detections_are_stale_only_for_lower_limit(config, frame_limit, expected):
    record = replace(RECORD, detections_key=DEFAULT_KEY, tubes_key=TUBES_KEY)
    assert config.get_first_stale_stage(record, frame_limit) == expected


@pytest.mark.parametrize(
    ("frame_limit", "expected"), [(None, "detect"), (25, "detect"), (20, "none"), (10, "detect")]
)
def test_truncated_detections_are_current_only_for_same_limit(config, frame_limit, expected):
    record = build_record(config, 20, 20)
    assert config.get_first_stale_stage(record, frame_limit) == expected


def test_copy_of_video_reuses_record_with_matching_limit(config):
    complete, truncated = build_record(config, 30), build_record(config, 20, 20)
    records_by_key = index_records_by_key([complete, truncated])
    copy = VideoRecord("copy", fingerprint=RECORD.fingerprint)
    matches = [config.find_reusable_rows(copy, n, records_by_key) for n in (None, 30, 20, 10)]
    assert matches == [("link", complete), ("link", complete), ("link", truncated), None]


@pytest.mark.parametrize("stored_key", [DEFAULT_KEY, ONE_CROP_KEY])
@pytest.mark.parametrize("crop_count", [1, 10])
def test_crop_count_does_not_invalidate_model_that_ignores_it(crop_count, stored_key):
    config = RunConfig.load_for_model("jhmdb", [f"testing.crops={crop_count}"])
    assert config.compute_detections_key(RECORD) == DEFAULT_KEY
    record = replace(RECORD, detections_key=stored_key, tubes_key=TUBES_KEY)
    assert config.get_first_stale_stage(record, None) == "none"


def test_crop_count_invalidates_model_that_averages_crops(config):
    card = config.card.model_copy(update={"network": NetworkOptions(net="c3d")})
    record = build_record(replace(config, card=card), 30)
    one_crop_config = replace(RunConfig.load_for_model("jhmdb", ["testing.crops=1"]), card=card)
    assert replace(config, card=card).get_first_stale_stage(record, None) == "none"
    assert one_crop_config.get_first_stale_stage(record, None) == "detect"


@pytest.mark.parametrize(
    ("model", "labels", "settings", "boxes_digest", "expected"),
    [
        ("jhmdb", None, ["link.potts=2"], "", "link"),
        ("jhmdb", "fly", [], "", "score"),
        ("jhmdb", "fly", ["people.max_people=1"], "", "detect"),
        ("jhmdb", None, ["flow=fast"], "", "detect"),
        ("jhmdb", None, [], "1234", "detect"),
        ("ucf101", None, [], "", "detect"),
    ],
)
@pytest.mark.parametrize("frame_limit", [None, 30])
def test_each_change_invalidates_only_its_stages(
    config, model, labels, settings, boxes_digest, expected, frame_limit
):
    record = build_record(config, 30, frame_limit)
    changed = RunConfig.load_for_model(model, settings, RequestedLabels.parse_labels(labels))
    assert changed.get_first_stale_stage(record, frame_limit, boxes_digest) == expected


@pytest.mark.parametrize(
    ("net", "settings", "expected"),
    [
        ("descriptors", (), 0.03),
        ("descriptors", ("link.label_threshold=0.2",), 0.2),
        ("light", (), 0.5),
    ],
)
def test_evaluation_keeps_low_scores_of_a_calibrated_model(config, net, settings, expected):
    update = {"network": NetworkOptions(net=net), "settings": ("link.label_threshold=0.5",)}
    card = config.card.model_copy(update=update)
    config = RunConfig("jhmdb", card, Settings.parse_overrides(card.settings + settings), settings)
    assert config.include_low_scores().settings.link.label_threshold == expected
    assert config.include_low_scores().setting_overrides == settings


def test_only_a_new_store_gets_the_default_model(config, tmp_path):
    assert RunConfig.load_for_store(None, None, [], replace=False).model == "everyday"
    assert RunConfig.load_for_training([]).model == "jhmdb"
    with Store.open_for_writing(tmp_path) as store:
        config.save_settings(store)
        assert RunConfig.load_for_store(store, None, [], replace=True).model == "jhmdb"
