"""The argument that every exporter takes."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tubeflow.errors import ConfigurationError
from tubeflow.storage.store.schemas import VideoRecord


@dataclass(frozen=True)
class ExportOptions:
    """The tubes to export, and their destination.

    Attributes:
        output_path: Absolute path of the output file or directory.
        records: The videos to export. At least one, each with stored results.
        labels: The labels to export. Empty selects all.
        min_score: Minimum score of an exported tube.
        replace: Whether existing files may be overwritten.
        is_directory: Whether `output_path` is a directory.
        label_map_path: AVA's label map, which assigns the class IDs of that format.
    """

    output_path: Path
    records: Sequence[VideoRecord]
    labels: Collection[str]
    min_score: float
    replace: bool
    is_directory: bool = False
    label_map_path: Path | None = None

    def validate_video_files(self) -> None:
        """Raise ConfigurationError if a record is of imported detections, without a frame size."""
        for record in self.records:
            if not record.width:
                raise ConfigurationError(
                    f"{record.video} has no video file, which this format requires. Export to .csv."
                )

    def validate_overwrite(self, paths: Iterable[Path]) -> None:
        """Raise ConfigurationError if one of `paths` exists and `replace` is false."""
        for path in paths:
            if path.exists() and not self.replace:
                raise ConfigurationError(
                    f"{path} already exists. Specify another output path, or add --replace."
                )
