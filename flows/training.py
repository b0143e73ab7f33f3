"""The flow that trains a model on a data set."""

import logging
from pathlib import Path

from tubeflow.flows import DEFAULT_STORE
from tubeflow.flows.runtime.flow_definition import define_flow
from tubeflow.flows.runtime.store_run import open_store_run
from tubeflow.flows.training_data import ClusterStages, probe_training_examples
from tubeflow.tasks.config.presets import apply_preset
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.evaluation.training_split import load_training_split
from tubeflow.tasks.summary import Summary, format_count

logger = logging.getLogger(__name__)


@define_flow
def train(
    dataset: str,
    data: Path,
    out: Path,
    store: Path = DEFAULT_STORE,
    split: int = 1,
    available_only: bool = False,
    settings: list[str] | None = None,
    replace: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    preset: str = "default",
    validation_fold: int | None = None,
) -> Summary:
    """Train a model on a data set's training videos.

    Args:
        dataset: A public data set's name, or a file or directory of your own annotations.
        data: The data set's directory.
        out: The output directory for the model.
        store: Where features, clips and checkpoints are cached.
        split: The number of the data set's split.
        available_only: Train on the videos that are on disk.
        settings: KEY=VALUE overrides, such as training.steps=1000.
        replace: Allow overwriting a model in `out`.
        workers: The number of local workers. By default one for each GPU or core.
        scheduler: The address of a Dask scheduler to use instead.
        preset: default, or paper for the networks and schedule of the chained paper.
        validation_fold: A fold of the training videos to hold out, from 1 to 5.

    Returns:
        The counts of processed and failed videos.

    Raises:
        VideosFailed: Some videos failed. The model was trained on the others and is saved.
    """
    output_directory = out.expanduser().resolve()
    loaded_dataset, examples = load_training_split(
        dataset, data, split, available_only, output_directory, replace, validation_fold
    )
    run_config = RunConfig.load_for_training(apply_preset(preset, loaded_dataset, settings or []))
    with open_store_run(store, lambda _: run_config, workers, scheduler) as run:
        # This imports torch, which must not delay the validation of the arguments.
        from tubeflow.tasks.training.trainers import get_trainer, save_trained_model

        jobs = probe_training_examples(run, loaded_dataset, examples)
        model = get_trainer(run_config.settings).train_model(
            run_config, loaded_dataset.labels, ClusterStages(run, loaded_dataset, jobs)
        )
        metadata = {"dataset": loaded_dataset.name, "split": split, "preset": preset}
        if validation_fold:
            metadata["validation_fold"] = validation_fold
        save_trained_model(model, run_config.settings, metadata, output_directory)
    if untrained_count := len(loaded_dataset.labels) - len(model.labels):
        untrained_labels = format_count(untrained_count, "label")
        logger.info("%s had no examples. `evaluate` scores those from text.", untrained_labels)
    logger.info("Model: %s", output_directory)
    return run.summary.raise_for_failures()
