"""The locations within a store directory, and file names derived from user input."""

import hashlib
import re
from pathlib import Path

MAX_FILE_NAME_BYTES = 120
_MAX_COMPONENT_BYTES, _MAX_RELATIVE_PATH_BYTES = 255, 768
SETTINGS_FILE_NAME = "store.json"
#: Copies of the pretrained backbones, for external workers.
BACKBONES_DIRECTORY_NAME = ".backbones"
#: The list of the cues that `extract` has written.
CUE_INDEX_FILE_NAME = "extracted.parquet"


def get_settings_path(store_directory: Path) -> Path:
    """Return the path of `store.json`, which holds the format number and the settings."""
    return store_directory / SETTINGS_FILE_NAME


def get_cues_directory(store_directory: Path) -> Path:
    """Return the directory of cached flow and part maps."""
    return store_directory / "cues"


def get_reports_directory(store_directory: Path) -> Path:
    """Return the directory that has one subdirectory for each report."""
    return store_directory / "reports"


def get_renders_directory(store_directory: Path) -> Path:
    """Return the default output directory of `tubeflow render`."""
    return store_directory / "renders"


def get_training_directory(store_directory: Path) -> Path:
    """Return the directory of cached training data and checkpoints."""
    return store_directory / "training"


def get_pyramid_cache_directory(store_directory: Path) -> Path:
    """Return the directory of feature pyramids cached during training."""
    return get_training_directory(store_directory) / "pyramids"


def sanitize_file_name(text: str) -> str:
    """Convert `text` to one portable, non-empty path component of at most MAX_FILE_NAME_BYTES."""
    name = re.sub(r"[^\w.+-]+", "_", text).strip("._-")
    return name.encode()[-MAX_FILE_NAME_BYTES:].decode(errors="ignore") or "_"


def build_video_output_path(directory: Path, video_name: str, suffix: str) -> Path:
    """Return `directory / (video_name + suffix)`, which is distinct for each `video_name`.

    A name that would leave `directory`, or is not a valid path, is edited and gets a hash.
    """
    parts = [part for part in re.split(r"[/\\]", video_name) if part.strip(".")] or ["_"]
    if len(video_name.encode()) > _MAX_RELATIVE_PATH_BYTES:
        parts = parts[-1:]
    parts = [_truncate_name(re.sub("[:\0]", "_", part), _MAX_COMPONENT_BYTES) for part in parts]
    if "/".join(parts) != video_name or len((parts[-1] + suffix).encode()) > _MAX_COMPONENT_BYTES:
        suffix = f"~{hashlib.sha256(video_name.encode()).hexdigest()[:12]}{suffix}"
        parts[-1] = _truncate_name(parts[-1], _MAX_COMPONENT_BYTES - len(suffix.encode()))
    return directory.joinpath(*parts[:-1], parts[-1] + suffix)


def _truncate_name(name: str, max_bytes: int) -> str:
    return name.encode()[:max_bytes].decode(errors="ignore")
