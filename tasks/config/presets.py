"""The presets of `train` and `ablate`: lists of setting overrides."""

from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.storage.datasets.splits import Dataset
from tubeflow.tasks.config.settings import Settings, merge_overrides

PRESETS = {
    "default": [],
    "paper": [
        "network.net=c3d", "people.boxes=parts", "link.labels=one", "training.optimiser=sgd",
        "training.learning_rate=1e-4", "training.weight_decay=5e-4", "training.batch=16",
        "training.steps=60000", "training.drops=[20000,40000]",
    ],
}  # fmt: skip
# The schedules of Section 4.3 that differ from UCF101's. The paper omits HMDB51's drop steps.
_DATASET_SCHEDULES = {
    ("paper", "jhmdb"): ["training.steps=20000", f"training.drops={[*range(2000, 20000, 2000)]}"],
    ("paper", "hmdb51"): ["training.steps=40000", "training.drops=[20000,30000]"],
}
_CARD_SETTING_GROUPS = ("flow", "people", "link", "testing")
_PARTS_SOURCES = ("jhmdb", "mpii", "lsp", "ntu", "model")


def apply_preset(preset: str, dataset: Dataset | None, setting_overrides: list[str]) -> list[str]:
    """Merge a preset with the user's overrides, and validate the result for training.

    Args:
        preset: A key of `PRESETS`.
        dataset: The training data, which may select a schedule. None skips its validation.
        setting_overrides: KEY=VALUE strings, which take precedence over the preset.

    Returns:
        The effective overrides.

    Raises:
        ConfigurationError: The preset is unknown, a setting is invalid or is not supported by the
            network, or a path does not exist.
        DatasetError: The data set lacks the annotations that the network is trained on.
    """
    if preset not in PRESETS:
        raise ConfigurationError(f"Unknown preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    schedule = _DATASET_SCHEDULES.get((preset, dataset.name), []) if dataset else []
    merged_overrides = merge_overrides([*PRESETS[preset], *schedule, *setting_overrides])
    settings = Settings.parse_overrides(merged_overrides)
    _validate_paths(settings)
    _validate_training_options(settings)
    if dataset:
        _validate_annotations(settings, dataset)
    return merged_overrides


def select_card_settings(setting_overrides: list[str]) -> tuple[str, ...]:
    """Return the overrides of a training run that become its model's inference defaults."""
    merged_overrides = merge_overrides(setting_overrides)
    return tuple(text for text in merged_overrides if text.startswith(_CARD_SETTING_GROUPS))


def _validate_paths(settings: Settings) -> None:
    paths = {f"parts.{name}": getattr(settings.parts, name) for name in _PARTS_SOURCES}
    paths["training.start_from"] = settings.training.start_from
    paths["network.true_flow"] = settings.network.true_flow
    for key, path in paths.items():
        if path and not path.exists():
            raise ConfigurationError(f"{key}: there is no file or directory {str(path)!r}.")


def _validate_training_options(settings: Settings) -> None:
    network, training = settings.network, settings.training
    capabilities = get_architecture(network).capabilities
    if "training" not in capabilities:
        raise ConfigurationError(
            f"network.net={network.net} cannot be trained on one data set. To add labels to such "
            "a model, use `tubeflow finetune`."
        )
    for name, capability in (
        ("start_from", "pretrained_streams"),
        ("processes", "distributed_training"),
    ):
        if (value := getattr(training, name)) and capability not in capabilities:
            raise ConfigurationError(
                f"training.{name}={value} is not supported by network.net={network.net}. "
                "Add --preset paper, or remove the setting."
            )
    if training.detector_steps and "training_without_boxes" in capabilities:
        raise ConfigurationError(
            f"training.detector_steps={training.detector_steps} requires --preset default: "
            f"network.net={network.net} trains no single-shot detector. Remove the setting."
        )
    if training.batch % (training.processes or 1):
        raise ConfigurationError(
            f"training.batch={training.batch} must be a multiple of "
            f"training.processes={training.processes}."
        )
    if network.width < 1 and training.batch == training.processes:
        raise ConfigurationError(
            f"network.width={network.width} adds batch normalisation, which needs two clips per "
            f"process. Raise training.batch={training.batch} to {2 * training.batch} or more."
        )


def _validate_annotations(settings: Settings, dataset: Dataset) -> None:
    capabilities = get_architecture(settings.network).capabilities
    if not dataset.has_boxes and "training_without_boxes" not in capabilities:
        raise DatasetError(
            f"network.net={settings.network.net} requires box annotations, and {dataset.name} has "
            "no boxes. Add --preset paper."
        )
    if "segmenter_training" in capabilities and not (
        any(getattr(settings.parts, name) for name in _PARTS_SOURCES)
        or any(example.read_skeletons for example in dataset.train)
    ):
        raise DatasetError(
            f"Fast-Net requires keypoint annotations, and {dataset.name} has none. Add --set "
            "parts.lsp=DIR (or parts.jhmdb, parts.mpii, parts.ntu), or parts.model=DIR."
        )
