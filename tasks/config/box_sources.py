"""The files of `--person-boxes` that a store has saved, and the videos that each applies to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from tubeflow.errors import DatasetError
from tubeflow.storage.filesystem import require_local_path
from tubeflow.storage.formats.person_boxes import PersonBoxes
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import escape_invalid_utf8
from tubeflow.storage.video import Source
from tubeflow.tasks.config.run_config import get_boxes_digest

# No stored key has this digest, so a video with it is always stale.
_UNAVAILABLE_DIGEST = "unavailable"


@dataclass(frozen=True)
class BoxSource:
    """Where a video's person boxes come from. The default is the model's detector.

    Attributes:
        digest: The digest of the imported boxes, for the cache keys.
        boxes: The imported boxes.
        error: The reason why imported boxes are unavailable, which fails a job that decodes.
    """

    digest: str = ""
    boxes: PersonBoxes | None = None
    error: str | None = None


class BoxFileScope(TypedDict):
    """The videos that a file applies to, and the directories whose new videos it applies to."""

    videos: list[str]
    roots: list[str]


#: By absolute path. It is saved as `person_boxes` in the store's settings.
type BoxFiles = Mapping[str, BoxFileScope]


def resolve_box_file(person_boxes: str | Path | None) -> str | None:
    """Return the absolute path of a `--person-boxes` value. None and "" are returned unchanged.

    Raises:
        ConfigurationError: It is a URL.
        DatasetError: It does not exist.
    """
    if not person_boxes:
        return None if person_boxes is None else ""
    path = require_local_path(person_boxes, "--person-boxes").expanduser().resolve()
    if not path.exists():
        raise DatasetError(f"--person-boxes: there is no file or directory {str(person_boxes)!r}.")
    return str(path)


def assign_box_files(
    store: Store, sources: Sequence[Source], box_file: str | None, roots: Sequence[str] = ()
) -> BoxFiles:
    """Return the store's files, updated for a run.

    Args:
        store: The store, which is not changed.
        sources: The run's videos.
        box_file: The file for all of `sources`, or "" for the model's detector. With None, only
            the new videos are assigned, by their directory.
        roots: The directories that were passed together with `box_file`.
    """
    names, roots = {source.video for source in sources}, () if box_file is None else roots
    files = {
        path: BoxFileScope(
            videos=[
                name
                for name in scope["videos"]
                if (box_file is None if name in names else name in store.records)
            ],
            roots=[root for root in scope["roots"] if not any(_is_within(root, x) for x in roots)],
        )
        for path, scope in store.settings.get("person_boxes", {}).items()
    }
    if box_file:
        scope = files.setdefault(box_file, BoxFileScope(videos=[], roots=[]))
        scope["videos"] += sorted(names)
        scope["roots"] += roots
    elif box_file is None:
        assigned_names = {name for scope in files.values() for name in scope["videos"]}
        scopes = {root: scope for scope in files.values() for root in scope["roots"]}
        for source in sources:
            if source.video not in store.records and source.video not in assigned_names:
                parents = [root for root in scopes if _is_within(str(source.path), root)]
                if parents:
                    scopes[max(parents, key=len)]["videos"].append(source.video)
    return {path: scope for path, scope in files.items() if scope["videos"] or scope["roots"]}


def load_box_sources(
    store: Store,
    video_names: Iterable[str],
    box_files: BoxFiles | None = None,
    required_file: str | None = None,
) -> dict[str, BoxSource]:
    """Read the imported boxes of those of `video_names` that have a file.

    A file that no longer exists leaves stored tracks valid.

    Args:
        store: The store.
        video_names: The videos to return.
        box_files: By default the store's.
        required_file: A file whose errors are raised, instead of failing its videos.

    Raises:
        DatasetError: `required_file` is malformed, or has none of its videos.
    """
    requested_names, box_sources = set(video_names), {}
    box_files = store.settings.get("person_boxes", {}) if box_files is None else box_files
    for path, scope in box_files.items():
        if not (names := requested_names.intersection(scope["videos"])):
            continue
        boxes_by_video, error = {}, None
        try:
            boxes_by_video = _read_box_file(path, scope["videos"])
        except DatasetError as exception:
            if path == required_file:
                raise
            error = str(exception)
        is_offline = not Path(path).exists()
        for name in names:
            if (boxes := boxes_by_video.get(name)) is not None:
                box_sources[name] = BoxSource(boxes.compute_digest(), boxes)
                continue
            record = store.records.get(name)
            digest = get_boxes_digest(record) if record and is_offline else ""
            message = escape_invalid_utf8(
                f"--person-boxes: {error or f'{path} has no boxes for this video.'} "
                'Correct the file, or run detect on the video with --person-boxes "".'
            )
            box_sources[name] = BoxSource(digest or _UNAVAILABLE_DIGEST, error=message)
    return box_sources


def _read_box_file(path: str, video_names: list[str]) -> dict[str, PersonBoxes]:
    from tubeflow.storage.person_box_import import read_person_boxes  # It imports pandas.

    return read_person_boxes(path, video_names)


def _is_within(path: str, root: str) -> bool:
    return f"{path}/".startswith(f"{root.rstrip('/')}/")
