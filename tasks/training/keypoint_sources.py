"""Selects Fast-Net's training data, excluding the test videos of the current data set."""

from collections.abc import Sequence

from tubeflow.errors import ConfigurationError, DatasetError
from tubeflow.networks.loading.architectures import get_architecture
from tubeflow.networks.loading.model_card import SEGMENTER_FILE, read_card
from tubeflow.networks.options import PartsOptions
from tubeflow.storage.datasets.image_datasets import AnnotatedImage, read_lsp, read_mpii
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.datasets.splits import Dataset, Example
from tubeflow.storage.video import compute_fingerprint
from tubeflow.tasks.config.settings import Settings
from tubeflow.tasks.training.protocols import TrainedFastNet

type KeypointSource = AnnotatedImage | Example


def list_keypoint_sources(
    options: PartsOptions, dataset: Dataset, dataset_examples: Sequence[Example]
) -> list[KeypointSource]:
    """List the `dataset_examples` with keypoints, and the videos and images that `options` names.

    Raises:
        DatasetError: No source has keypoints.
    """
    examples = list(dataset_examples)
    for name, directory in (("jhmdb", options.jhmdb), ("ntu", options.ntu)):
        if directory and name != dataset.name:
            training_examples = load_dataset(name, directory).train
            examples += [example for example in training_examples if example.is_available]
    # J-HMDB's clips are excerpts of HMDB51's videos, with the same names.
    test_names = _get_test_video_names(dataset)
    sources: list[KeypointSource] = [
        example
        for example in examples
        if example.read_skeletons and example.source.video not in test_names
    ]
    for read_images, directory in ((read_mpii, options.mpii), (read_lsp, options.lsp)):
        sources += read_images(directory) if directory else []
    if not sources:
        raise DatasetError(
            f"Fast-Net requires keypoint annotations, and no training video of {dataset.name} has "
            "any. Set parts.jhmdb, parts.mpii, parts.lsp, parts.ntu or parts.model."
        )
    return sources


def compute_video_fingerprints(sources: Sequence[KeypointSource]) -> dict[str, str]:
    """Return the fingerprint of each video among `sources`, by name."""
    videos = [source.source for source in sources if isinstance(source, Example)]
    return {video.video: compute_fingerprint(video.path) for video in videos}


def reuse_fastnet(settings: Settings, dataset: Dataset) -> TrainedFastNet:
    """Return the Fast-Net of the model `settings.parts.model`.

    Raises:
        ConfigurationError: The model has no Fast-Net, its size differs from `settings.network`,
            or it was trained on test videos of `dataset`.
    """
    assert settings.parts.model
    card = read_card(settings.parts.model)
    setting = f"parts.model={card.directory}"
    if "segmenter_training" not in get_architecture(card.network).capabilities:
        raise ConfigurationError(f"{setting} has no Fast-Net. Use a model of the preset paper.")
    for name in ("parts_size", "parts_width"):
        if (value := getattr(card.network, name)) != getattr(settings.network, name):
            raise ConfigurationError(f"{setting} requires --set network.{name}={value}.")
    if overlap := card.trained_on.keys() & _get_test_video_names(dataset):
        raise ConfigurationError(
            f"{setting} was trained on test videos of this split, such as {min(overlap)}. "
            "Use a model that was trained on this split."
        )
    return TrainedFastNet(card.directory / SEGMENTER_FILE, dict(card.trained_on))


def _get_test_video_names(dataset: Dataset) -> set[str]:
    return {example.source.video for example in dataset.held_out_examples}
