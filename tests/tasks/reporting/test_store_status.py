import json
import shutil
from dataclasses import replace

import pytest

from tubeflow.networks.loading.model_card import CARD_FILE, read_card
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoResult
from tubeflow.storage.store.video_discovery import identify_video
from tubeflow.storage.video import Source
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.reporting.store_status import format_store_status, group_records_by_state


@pytest.fixture
def store_directory(tmp_path):
    """A store of three up-to-date videos, computed with the model in tmp_path/model."""
    shutil.copytree(read_card("jhmdb").directory, tmp_path / "model")
    config = RunConfig.load_for_model(tmp_path / "model", ["link.potts=1"])
    with Store.open_for_writing(tmp_path / "store") as store:
        config.save_settings(store)
        for name in ("a.mp4", "b.mp4", "c.mp4"):
            (tmp_path / name).write_text(name)
            record = identify_video(Source(name, tmp_path / name))
            record = replace(
                record, frames=3, fps=25, labels=config.labels.all_labels,
                detections_key=config.compute_detections_key(record), tubes_key=config.tubes_key,
            )  # fmt: skip
            store.commit_results([VideoResult(record, None, [])])
    return tmp_path / "store"


def count_states(store_directory):
    groups = group_records_by_state(Store(store_directory))
    return {state: len(records) for state, records in groups.items() if records}


def write_version_0_1_settings(store_directory, model):
    """Version 0.1.0 stored neither `named` nor `text_only`, and had models of format 1."""
    settings = {
        "model": model, "model_digest": "f41f87224d28eb85b6740b8c", "labels": ["run", "sit"],
        "set": ["link.potts=1"], "values": {"decoder": "pyav"},
    }  # fmt: skip
    (store_directory / "store.json").write_text(json.dumps({"format": 1, "settings": settings}))


def test_status_compares_results_with_stored_settings(store_directory):
    assert count_states(store_directory) == {"done": 3}
    assert "Warning" not in format_store_status(Store(store_directory))
    with Store.open_for_writing(store_directory) as store:
        store.update_settings(set=["link.potts=2"])
    assert count_states(store_directory) == {"stale": 3}


def test_status_checks_files_when_model_directory_is_missing(store_directory, tmp_path):
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "b.mp4").write_text("modified")
    (tmp_path / "c.mp4").unlink()
    assert count_states(store_directory) == {"done": 1, "stale": 1, "gone": 1}
    status = format_store_status(Store(store_directory))
    assert f"Model     {tmp_path / 'model'}, 21 labels" in status
    assert "not checked against the model" in status


def test_status_reads_version_0_1_store_with_format_1_model(store_directory, tmp_path):
    card_path = tmp_path / "model" / CARD_FILE
    card_path.write_text(json.dumps(json.loads(card_path.read_text()) | {"format": 1}))
    write_version_0_1_settings(store_directory, str(tmp_path / "model"))
    status = format_store_status(Store(store_directory))
    assert "not checked against the model" in status
    assert "done      3" in status


def test_status_reads_version_0_1_store_with_shipped_model(store_directory):
    write_version_0_1_settings(store_directory, "ucf101")
    assert "Settings  link.potts=1" in format_store_status(Store(store_directory))
    assert count_states(store_directory) == {"stale": 3}
