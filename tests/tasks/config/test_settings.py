import pytest

import ojla
import tvl1
from tubeflow.errors import ConfigurationError
from tubeflow.tasks.config.settings import Settings, merge_overrides


def test_parse_overrides_returns_defaults_for_empty_list():
    assert Settings.parse_overrides([]) == Settings()


def test_presets_and_single_values_apply_in_order():
    settings = Settings.parse_overrides(
        ["flow.warps=9", "flow=fast", "link=paper", " link.m_best = 3"]
    )
    assert settings.flow == tvl1.PRESETS["fast"]
    assert settings.link.m_best == 3
    assert settings.link.gate_px == ojla.PRESETS["paper"].gate_px


def test_values_are_converted_to_field_types():
    settings = Settings.parse_overrides(
        ["keep_cues=False", "link.start_iou=null", "link.labels=one"]
    )
    assert (settings.keep_cues, settings.link.start_iou, settings.link.labels) == (
        False,
        None,
        "one",
    )


def test_empty_value_resets_earlier_overrides():
    assert merge_overrides(["link.potts=1", "stall_s=5", "flow=fast", "link=", "stall_s="]) == [
        "flow=fast"
    ]


@pytest.mark.parametrize("text", ["none", "None", "null"])
def test_none_clears_optional_setting(text):
    assert Settings.parse_overrides(["link=paper", f"link.gate_px={text}"]).link.gate_px is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [("2,3,4", (2, 3, 4)), ("5, 1", (5, 1)), ("[5,1]", (5, 1)), ("5", (5,))],
)
def test_sequence_accepts_commas_json_and_single_value(text, expected):
    assert Settings.parse_overrides(["flow=fast", f"flow.warps={text}"]).flow.warps == expected


def test_comma_in_path_is_not_a_separator():
    assert Settings.parse_overrides(["parts.lsp=a,b"]).parts.lsp.name == "a,b"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("flow.warps=2,x", "Invalid value for flow.warps: .*got 'x'"),
        ("link.potts=none", "Invalid value for link.potts: .*got None"),
        ("link.gate_iou=2", "Invalid value for link: gate_iou .*2"),
        ("link.gate=1", "Unknown setting 'link.gate'. Choose from labels"),
        ("flow=slow", "Unknown flow preset 'slow'"),
        ("link", "KEY=VALUE"),
    ],
)
def test_invalid_override_raises_configuration_error(override, message):
    with pytest.raises(ConfigurationError, match=message):
        Settings.parse_overrides([override])
