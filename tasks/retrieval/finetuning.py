"""Adds labels to a store's model, from examples in that store."""

from collections.abc import Sequence
from pathlib import Path

from tubeflow.errors import ConfigurationError
from tubeflow.networks.loading.finetuned_model import save_finetuned_model
from tubeflow.networks.loading.model_card import CARD_FILE, list_shipped_models, read_card
from tubeflow.tasks.retrieval.collection import Collection
from tubeflow.tasks.retrieval.examples import Example
from tubeflow.tasks.retrieval.few_shot import LabelMetrics, fit_labels, select_examples
from tubeflow.tasks.retrieval.similarity_search import load_query_weights


def finetune_model(
    collection: Collection, examples: Sequence[Example], output_directory: Path, replace: bool
) -> dict[str, LabelMetrics]:
    """Write a model with the labels of the store's model and those of the examples.

    Args:
        collection: The store. If its model is finetuned, the labels of `examples` are fitted
            again, and its other added labels are kept.
        examples: From `read_example_table` or `read_annotated_examples`.
        output_directory: The new model's directory.
        replace: Allow overwriting a model in `output_directory`.

    Returns:
        The cross-validated metrics of each fitted label.

    Raises:
        ConfigurationError: `output_directory` is in use.
        DatasetError: As for `select_examples` and `fit_labels`.
        ModelError: The store's model or the text encoder cannot be loaded.
    """
    output_directory = output_directory.expanduser().resolve()
    _validate_output_directory(output_directory, replace)
    card = collection.config.card
    examples = select_examples(examples, card.base_labels)
    labels = list(dict.fromkeys(example.label for example in examples))
    text_weights = dict(zip(labels, load_query_weights(labels)[0], strict=True))
    head, metrics = fit_labels(collection, examples, text_weights)
    save_finetuned_model(
        card, output_directory, head,
        {label: values._asdict() for label, values in metrics.items()},
        {x.video: collection.records[x.video].fingerprint for x in examples},
    )  # fmt: skip
    return metrics


def _validate_output_directory(directory: Path, replace: bool) -> None:
    shipped_directories = [read_card(name).directory.resolve() for name in list_shipped_models()]
    if directory.is_file() or directory in shipped_directories:
        raise ConfigurationError(f"--out {directory} is a file or a shipped model. Choose another.")
    if (directory / CARD_FILE).exists() and not replace:
        raise ConfigurationError(
            f"{directory} already holds a model. Choose another --out, or add --replace."
        )
