import json
import shutil
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
import torch

from tubeflow.errors import ModelError
from tubeflow.networks.backbones.weight_files import fetch_backbone_files
from tubeflow.networks.loading import model_card
from tubeflow.networks.loading.architectures import ARCHITECTURES
from tubeflow.networks.loading.model_card import read_card
from tubeflow.networks.loading.model_loader import load_model
from tubeflow.networks.options import NetworkOptions


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(read_card("jhmdb").directory, tmp_path / "copy")


def edit_card(directory, **changes):
    path = directory / "card.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes))


def test_digest_depends_on_weights_and_not_on_directory(model_directory):
    assert read_card(model_directory).digest == read_card("jhmdb").digest
    with (model_directory / "scorer.safetensors").open("ab") as file:
        file.write(b" ")
    assert read_card(model_directory).digest != read_card("jhmdb").digest
    assert read_card(model_directory).segmenter_digest == read_card("jhmdb").segmenter_digest


def test_read_card_lists_shipped_models_for_unknown_name():
    with pytest.raises(ModelError, match=r"neither a shipped model \(everyday, jhmdb, ucf101"):
        read_card("kinetics")


@pytest.mark.parametrize(("card_format", "age"), [(1, "older"), (99, "newer")])
def test_read_card_rejects_other_formats(model_directory, card_format, age):
    edit_card(model_directory, format=card_format, unknown_field=True)
    with pytest.raises(ModelError, match=f"{age} tubeflow"):
        read_card(model_directory)


def test_read_card_raises_model_error_for_invalid_json(model_directory):
    (model_directory / "card.json").write_text("{")
    with pytest.raises(ModelError, match=r"card\.json is invalid"):
        read_card(model_directory)


def test_load_model_names_layer_with_mismatched_weights(model_directory):
    edit_card(model_directory, labels=["one", "two"])
    with pytest.raises(ModelError, match=r"does not match.*chain\.nets"):
        load_model(model_directory)


def test_backbones_load_from_directory(tmp_path, monkeypatch):
    hub_paths = fetch_backbone_files()
    monkeypatch.setenv("TUBEFLOW_BACKBONES", str(tmp_path))
    with pytest.raises(ModelError, match=r"model\.safetensors "):
        fetch_backbone_files()
    for name, path in hub_paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(path)
    assert fetch_backbone_files() == {name: path.resolve() for name, path in hub_paths.items()}


def test_jhmdb_model_was_trained_on_exactly_the_training_clips_of_split_1(data):
    lines = [
        (path.name.removesuffix("_test_split1.txt"), *line.split())
        for path in (data / "jhmdb" / "splits").glob("*_split1.txt")
        for line in path.read_text().splitlines()
    ]
    training_videos = {f"{label}/{name[:-4]}" for label, name, subset in lines if subset == "1"}
    assert read_card("jhmdb").trained_on.keys() == training_videos


def test_ucf101_model_was_trained_only_on_training_videos(data):
    training_videos = (data / "ucf101/ucfTrainTestlist/trainlist01.txt").read_text().split()
    assert {f"{video}.avi" for video in read_card("ucf101").trained_on} < set(training_videos)


def test_shipped_models_are_smaller_than_40_mb():
    files = read_card("jhmdb").directory.parent.rglob("*.*")
    assert sum(path.stat().st_size for path in files) < 40e6


def test_batch_size_is_halved_when_out_of_memory(monkeypatch):
    components = load_model("jhmdb")
    images = list(np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8))
    expected = [output.parts for output in components.run_networks(images)]
    backbone = components.pyramid_networks.backbone
    compute_pyramid = backbone.compute_pyramid

    def compute_single_pyramid(batch):
        if len(batch) > 1:
            raise torch.OutOfMemoryError
        return compute_pyramid(batch)

    monkeypatch.setattr(components.executor, "batch_size", 8)
    monkeypatch.setattr(backbone, "compute_pyramid", compute_single_pyramid)
    actual = [output.parts for output in components.run_networks(images)]
    assert components.executor.batch_size == 1
    assert np.equal(actual, expected).mean() > 0.99


def test_segmenter_and_detectors_share_one_backbone_pass(monkeypatch):
    components, batch_sizes = load_model("jhmdb"), []
    backbone = components.pyramid_networks.backbone
    compute_pyramid = backbone.compute_pyramid

    def record_batch(batch):
        batch_sizes.append(len(batch))
        return compute_pyramid(batch)

    monkeypatch.setattr(backbone, "compute_pyramid", record_batch)
    images = [np.zeros((64, 64, 3), np.uint8)] * 2
    outputs = components.run_networks(images, detect_people=True, detect_actors=True)
    assert batch_sizes == [2]
    assert all(output.person_boxes and output.dense_predictions for output in outputs)


def test_load_model_rejects_another_digest():
    with pytest.raises(ModelError, match=r"another version.*expected 0123"):
        load_model("jhmdb", digest="0123")


def test_digest_includes_a_new_option_only_if_it_is_not_the_default():
    class ExtendedOptions(NetworkOptions):
        backbone: str = "xclip"

    def compute_digest(**options):
        network = ExtendedOptions(**read_card("jhmdb").network.model_dump())
        network = network.model_copy(update=options)
        return read_card("jhmdb").model_copy(update={"network": network}).digest

    expected = read_card("jhmdb").digest
    assert compute_digest() == compute_digest(backbone="xclip") == expected
    assert compute_digest(backbone="other") != expected


def test_digest_is_independent_of_the_format(model_directory, monkeypatch):
    expected = read_card(model_directory).digest
    monkeypatch.setattr(model_card, "MODEL_FORMAT", 3)
    edit_card(model_directory, format=3)
    assert read_card(model_directory).digest == expected


def test_every_net_has_an_architecture():
    assert set(ARCHITECTURES) == set(get_args(NetworkOptions.model_fields["net"].annotation))


def test_architectures_and_protocols_do_not_import_torch():
    imports = "tubeflow.networks.loading.architectures, tubeflow.networks.protocols"
    code = f"import sys, {imports}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
