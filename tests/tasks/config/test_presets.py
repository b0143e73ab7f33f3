import pytest

from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.storage.datasets.splits import Dataset
from tubeflow.tasks.config.presets import apply_preset, select_card_settings


def test_overrides_take_precedence_over_dataset_schedule_and_preset(tmp_path):
    dataset = Dataset("jhmdb", ("run",), [], [])
    overrides = apply_preset("paper", dataset, [f"parts.lsp={tmp_path}", "training.batch=4"])
    assert {"network.net=c3d", "training.steps=20000", "training.batch=4"} <= set(overrides)
    assert select_card_settings(overrides) == ("people.boxes=parts", "link.labels=one")


def test_only_default_preset_accepts_detector_steps():
    overrides = ["training.detector_steps=3"]
    assert apply_preset("default", None, overrides) == overrides
    with pytest.raises(ConfigurationError, match=r"detector_steps=3 requires --preset default"):
        apply_preset("paper", None, overrides)


def test_overrides_are_validated_together_with_preset():
    assert "network.frames=8" in apply_preset("paper", None, ["network.frames=8"])
    with pytest.raises(ConfigurationError, match="--preset paper"):
        apply_preset("default", None, ["network.frames=8"])


@pytest.mark.parametrize(
    ("preset", "overrides", "message"),
    [
        ("fast", [], "Unknown preset 'fast'"),
        ("default", ["training.processes=2"], "training.processes=2 is not supported"),
        ("default", ["training.start_from=."], "training.start_from=.* is not supported"),
        ("paper", ["parts.lsp=absent"], "parts.lsp: there is no file or directory"),
        ("paper", ["training.processes=3"], "training.batch=16 must be a multiple"),
        ("paper", ["training.processes=16", "network.width=0.5"], "two clips per process"),
    ],
)
def test_invalid_overrides_are_rejected_without_dataset(preset, overrides, message):
    with pytest.raises(ConfigurationError, match=message):
        apply_preset(preset, None, overrides)


@pytest.mark.parametrize(("preset", "message"), [("default", "no boxes"), ("paper", "keypoint")])
def test_dataset_without_required_annotations_is_rejected(preset, message):
    with pytest.raises(DatasetError, match=message):
        apply_preset(preset, Dataset("hmdb51", ("run",), [], [], has_boxes=False), [])
