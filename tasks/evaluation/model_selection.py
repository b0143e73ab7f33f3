"""Selects the model and settings with which a benchmark is evaluated."""

from tubeflow.errors import ConfigurationError
from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.networks.loading.model_card import list_shipped_models
from tubeflow.storage.datasets.registry import DATASET_READERS
from tubeflow.storage.store import Store
from tubeflow.tasks.config.labels import RequestedLabels
from tubeflow.tasks.config.run_config import BASE_MODEL, RunConfig
from tubeflow.tasks.evaluation.benchmark import Benchmark


def select_detection_config(
    benchmark: Benchmark, store: Store | None, model: str | None, setting_overrides: list[str],
    replace: bool, text_only: bool = False,
) -> RunConfig:  # fmt: skip
    """Configure the detection task. Labels that the model was not trained on are scored from text.

    Args:
        model: A shipped model's name or a model directory. None selects the store's model if the
            store has all of the data set's labels, else the model shipped for the data set.
        replace: Whether the model may differ from the store's.
        text_only: Whether to score the trained labels from text too.

    Raises:
        ConfigurationError: There is no default model, or the model was trained on a test video.
    """
    name, labels = benchmark.dataset.name, benchmark.dataset.labels
    stored_settings = store.settings if store else {}
    has_stored_model = stored_settings.get("model") and set(labels) <= set(
        stored_settings["labels"]
    )
    if not model and not has_stored_model:
        is_shipped = name in list_shipped_models()
        if not (is_shipped or text_only or benchmark.dataset.key_frame_files):
            raise ConfigurationError(
                f"No model for {name} ships with tubeflow. Add --model DIR, --text-only or "
                "--tubes FILE.\nTo train one: tubeflow train "
                f"{name if name in DATASET_READERS else 'ANNOTATIONS'} --data ROOT --out DIR"
            )
        model = name if is_shipped else BASE_MODEL
    run_config = RunConfig.load_for_store(
        store, model, setting_overrides,
        replace=replace, requested_labels=RequestedLabels(labels, text_only),
    )  # fmt: skip
    benchmark.validate_no_training_overlap(run_config.card)
    return run_config.include_low_scores()


def select_classification_config(
    benchmark: Benchmark, task: str, model: str | None, setting_overrides: list[str]
) -> RunConfig:
    """Configure the `task` "classification" or "temporal". Neither uses the store's tubes.

    Args:
        model: A shipped model's name or a model directory, in which `{split}` is replaced by the
            split number. None selects the model shipped for the data set.

    Raises:
        ConfigurationError: There is no default model, or the model does not support the task,
            shares no label with the data set, or was trained on a test video.
    """
    dataset = benchmark.dataset
    if not model and dataset.name not in list_shipped_models():
        raise ConfigurationError(
            f"No model for {dataset.name} ships with tubeflow. Add --model DIR."
        )
    model = (model or dataset.name).replace("{split}", str(benchmark.split))
    run_config = RunConfig.load_for_model(model, setting_overrides)
    card = run_config.card
    capabilities = get_architecture(card.network).capabilities
    if (task == "temporal" and "temporal_detection" not in capabilities) or (
        not dataset.has_boxes and "training_without_boxes" not in capabilities
    ):
        raise ConfigurationError(
            f"The model {card.name} does not support --task {task} on {dataset.name}. "
            "Use a model of the preset paper."
        )
    if set(card.labels).isdisjoint(dataset.labels):
        raise ConfigurationError(
            f"The model {card.name} has none of the labels of {dataset.name}. Use another --model."
        )
    benchmark.validate_no_training_overlap(card)
    return run_config
