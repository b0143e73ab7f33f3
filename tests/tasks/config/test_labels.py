import pytest

from tubeflow.errors import ConfigurationError
from tubeflow.networks.backbones.xclip_text import format_label_as_text
from tubeflow.tasks.config.labels import Labels, RequestedLabels


def test_parse_labels_normalises_and_deduplicates_in_order():
    assert RequestedLabels.parse_labels(" riding  a bicycle, walking,,Walking ").names == (
        "riding a bicycle",
        "walking",
    )
    assert RequestedLabels.parse_labels(None) is None
    with pytest.raises(ConfigurationError, match="up to 100 characters"):
        RequestedLabels.parse_labels("a" * 101)


@pytest.mark.parametrize(
    ("requested_labels", "expected"),
    [
        (RequestedLabels.parse_labels(""), Labels(("run", "sit"))),
        (RequestedLabels.parse_labels("run,fly"), Labels((), ("run", "fly"))),
        (RequestedLabels(("fly", "run")), Labels(("run", "sit"), ("fly",))),
        (RequestedLabels(("fly", "swim")), Labels((), ("fly", "swim"))),
    ],
)
def test_resolve_labels_mixes_trained_and_text_labels_unless_text_only(requested_labels, expected):
    assert requested_labels.resolve_labels(["run", "sit"]) == expected


def test_format_label_as_text_splits_snake_case_and_camel_case():
    assert [format_label_as_text(label) for label in ("kick_ball", "WalkingWithDog")] == [
        "kick ball",
        "walking with dog",
    ]
