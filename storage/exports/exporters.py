"""Looks up the exporter of stored tubes by format name or file suffix."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tubeflow.errors import ConfigurationError
from tubeflow.storage.exports import (
    ava_export,
    cvat_export,
    fiftyone_export,
    mot_export,
    table_export,
)
from tubeflow.storage.exports.export_options import ExportOptions
from tubeflow.storage.store import Store
from tubeflow.storage.store.queries import select_videos, validate_labels

logger = logging.getLogger(__name__)


class Exporter(NamedTuple):
    """An export format.

    Attributes:
        export: Returns the paths that it wrote.
        suffixes: The lower-case suffixes of the output path; "" is a directory.
    """

    export: Callable[[Store, ExportOptions], list[Path]]
    suffixes: tuple[str, ...]


#: Exporters by format name. The first that accepts a suffix is its default.
EXPORTERS: Mapping[str, Exporter] = {
    "csv": Exporter(table_export.export_csv, (".csv",)),
    "parquet": Exporter(table_export.export_parquet, (".parquet",)),
    "cvat": Exporter(cvat_export.export_cvat, (".xml", "")),
    "mot": Exporter(mot_export.export_mot, (".txt", "")),
    "ava": Exporter(ava_export.export_ava, (".csv",)),
    "fiftyone": Exporter(fiftyone_export.export_fiftyone, ("",)),
}


def export_tubes(
    store: Store,
    output_path: Path,
    *,
    videos: Sequence[str] = (),
    labels: Collection[str] = (),
    min_score: float = 0.0,
    replace: bool = False,
    format_name: str | None = None,
    label_map_path: Path | None = None,
) -> list[Path]:
    """Export stored results, including those of a video whose last attempt failed.

    Args:
        store: The store to read.
        output_path: A file, or a directory for one file per video.
        videos: Video names, paths or parent directories. Empty selects all videos with results.
        labels: The labels to export. Empty selects all.
        min_score: Minimum score of an exported tube.
        replace: Whether existing files may be overwritten.
        format_name: A key of `EXPORTERS`. By default, the suffix of `output_path` selects it.
        label_map_path: For the format `ava`, the label map that assigns class IDs.

    Returns:
        The paths of the written files.

    Raises:
        ConfigurationError: The format, a video or a label is unknown, or an output file exists.
    """
    output_path = output_path.expanduser().resolve()
    suffix = "" if output_path.is_dir() else output_path.suffix.lower()
    exporter = _select_exporter(format_name, suffix)
    if label_map_path and format_name != "ava":
        raise ConfigurationError("--label-map requires --format ava.")
    records = select_videos(store, videos, include_failed=True)
    validate_labels(records, labels)
    if failed_names := [record.video for record in records if record.status == "failed"]:
        logger.warning(
            "The last attempt failed for %d of the videos, such as %s. Their earlier results are "
            "exported.", len(failed_names), failed_names[0],
        )  # fmt: skip
    options = ExportOptions(
        output_path, records, labels, min_score, replace, not suffix, label_map_path
    )
    if suffix:  # A directory's exporter validates the files that it names.
        options.validate_overwrite([output_path])
    return exporter.export(store, options)


def _select_exporter(format_name: str | None, suffix: str) -> Exporter:
    if format_name and format_name not in EXPORTERS:
        raise ConfigurationError(
            f"Unknown --format {format_name!r}. Choose from {', '.join(EXPORTERS)}."
        )
    exporters = [EXPORTERS[format_name]] if format_name else EXPORTERS.values()
    for exporter in exporters:
        if suffix in exporter.suffixes:
            return exporter
    choices = {choice or "a directory" for exporter in exporters for choice in exporter.suffixes}
    raise ConfigurationError(
        f"The output path has the unsupported suffix {suffix!r}. "
        f"Specify one of: {', '.join(sorted(choices))}."
    )
