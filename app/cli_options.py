"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Paths = Annotated[
    list[str],
    Argument(metavar="PATH|URL", help="Videos, or directories or prefixes to search for them."),
]
DatasetName = Annotated[
    str,
    Argument(
        metavar="DATASET",
        help="jhmdb, ucf101, ucf101-classes, hmdb51, ntu, liris, ava, or your own annotations.",
    ),
]
DataDirectory = Annotated[Path, Option(metavar="ROOT", help="The data set's directory or prefix.")]
Split = Annotated[int, Option(metavar="N", help="Which of the data set's splits.")]
ValidationFold = Annotated[
    int | None,
    Option(metavar="N", help="Hold out fold N of 5 of the training videos, for validation."),
]
Preset = Annotated[str, Option(metavar="NAME", help="default, or paper for the chained paper's.")]
AvailableOnly = Annotated[
    bool, Option("--available-only", help="Use the videos that are on disk, if some are missing.")
]
StoreDirectory = Annotated[
    Path, Option("--store", metavar="DIR|URL", help="The directory or s3:// prefix of the results.")
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME|DIR",
        help="A shipped model, or a directory from `tubeflow train`. By default the store's.",
    ),
]
TextLabels = Annotated[
    str | None,
    Option(
        "--labels",
        metavar="A,B",
        help='Free-text action labels, scored from text. "" restores the model\'s labels.',
    ),
]
SettingOverrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting or a preset. May be repeated."),
]
KeepCues = Annotated[
    bool | None,
    Option("--keep-cues/--no-keep-cues", help="Cache flow and parts, for renders and new models."),
]
Replace = Annotated[
    bool, Option("--replace", help="Allow overwriting results of another model, labels or version.")
]
Prune = Annotated[
    bool, Option("--prune", help="Remove the rows of videos whose files are missing.")
]
WorkerCount = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Local workers. By default one for each GPU or core."),
]
StoredVideos = Annotated[
    list[str] | None,
    Argument(metavar="VIDEO", help="Names in the store, or paths. By default all."),
]
LabelFilter = Annotated[
    list[str] | None, Option("--label", metavar="NAME", help="Only this label. May be repeated.")
]
SchedulerAddress = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster instead.")
]
