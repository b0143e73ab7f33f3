"""An upgrade of a shipped model or of a default keeps stored rows until `--replace`."""

import json
import shutil

import pytest

from tubeflow.errors import StoreError
from tubeflow.networks.loading import model_card
from tubeflow.storage.store import Store
from tubeflow.tasks.config.labels import RequestedLabels
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.reporting.store_status import format_store_status


@pytest.fixture
def store(store_directory, model_directory, preset, monkeypatch):
    """The released store, as if its model were shipped."""
    monkeypatch.setattr(model_card, "_SHIPPED_MODELS_DIRECTORY", model_directory.parent)
    header = json.loads((store_directory / "store.json").read_text())
    header["settings"]["model"] = preset
    (store_directory / "store.json").write_text(json.dumps(header))
    return Store(store_directory)


def update_card(model_directory, **fields):
    path = model_directory / model_card.CARD_FILE
    card = json.loads(path.read_text())
    path.write_text(json.dumps(card | {name: card[name] + fields[name] for name in fields}))


def get_stale_stage(store, settings=(), replace=False):
    config = RunConfig.load_for_store(store, None, list(settings), replace=replace)
    return config.get_first_stale_stage(store.records["clip.mp4"], None)


def test_status_names_the_command_that_adds_tracks(store):
    command = f"`tubeflow reprocess --replace --store {store.root}`"
    assert f"Tracks    missing for 2 videos: {command}" in format_store_status(store)
    assert (get_stale_stage(store), get_stale_stage(store, replace=True)) == ("none", "detect")


def test_rows_survive_successive_upgrades_but_not_new_settings(store, model_directory):
    record, released_digest = store.records["clip.mp4"], store.settings["model_digest"]
    for fields in (
        {"labels": ["swim"]},
        {"settings": ["people.min_size=0.5", "flow.theta=0.2"]},
        {"settings": ["link.potts=7"]},
    ):
        update_card(model_directory, **fields)
        assert get_stale_stage(store) == "none"
        assert get_stale_stage(store, ["link.slack=2"]) == "link"
        assert get_stale_stage(store, ["people.min_size=0.3"]) == "detect"
        assert get_stale_stage(store, replace=True) == "detect"
        with Store.open_for_writing(store.root) as store:
            config = RunConfig.load_for_store(store, None, [], replace=False)
            config.save_settings(store)
        assert config.find_model_digest(record) == released_digest != config.card.digest
        assert config.is_outdated(record)


@pytest.mark.parametrize("preset", ["default"])
def test_other_labels_and_retrained_directories_still_require_replace(
    store, model_directory, tmp_path
):
    own_directory = shutil.copytree(model_directory, tmp_path / "own")
    update_card(model_directory, labels=["swim"])
    with pytest.raises(StoreError, match="for the model's own labels"):
        RunConfig.load_for_store(
            store, None, [], replace=False, requested_labels=RequestedLabels.parse_labels("fly")
        )
    with Store.open_for_writing(store.root) as store:
        RunConfig.load_for_store(store, str(own_directory), [], replace=False).save_settings(store)
    update_card(own_directory, labels=["swim"])
    with pytest.raises(StoreError, match="an earlier version of"):
        get_stale_stage(store)
