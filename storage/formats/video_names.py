"""Converts between the video names in other tools' files and those of a data set or a run."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tubeflow.errors import DatasetError
from tubeflow.storage.store.video_discovery import VIDEO_SUFFIXES

_EXTENSIONS = {*VIDEO_SUFFIXES, ".gif", ".h264", ".h265", ".hevc"}


def match_videos[Value](
    imported: Mapping[str, Value], video_names: Iterable[str], *, is_unnamed: bool = False
) -> dict[str, Value]:
    """Re-key `imported` by `video_names`, dropping the keys that match none.

    A key matches a name if, without extensions, one is a path suffix of the other. The name
    `class/clip` matches `clip`, `class_clip` and `any/prefix/class/clip.avi`, but not `other/clip`.

    Args:
        imported: Values by the file's video names.
        video_names: The names in the data set or the run.
        is_unnamed: The only key is derived from the file's path, so it matches a sole video.

    Returns:
        Values by the elements of `video_names` that have a match.

    Raises:
        DatasetError: A key matches two names, two keys match a name equally, or no key matches.
    """
    video_names = set(video_names)
    if is_unnamed and len(imported) == len(video_names) == 1:
        return dict(zip(video_names, imported.values(), strict=True))
    names_by_path: dict[str, list[str]] = {}
    names_by_alias: dict[str, list[str]] = {}
    for name in sorted(video_names):
        full_path, *suffixes = _list_path_suffixes(name)
        names_by_path.setdefault(full_path, []).append(name)
        for alias in {*suffixes, full_path.replace("/", "_")}:
            names_by_alias.setdefault(alias, []).append(name)

    candidates_by_name: dict[str, list[tuple[float, str]]] = {}  # Values are (specificity, key).
    for key in imported:
        full_path, *suffixes = _list_path_suffixes(key)
        lookups = [
            ([key] if key in video_names else None, math.inf),
            (names_by_path.get(full_path) or names_by_alias.get(full_path), full_path.count("/")),
            *((names_by_path.get(suffix), suffix.count("/")) for suffix in suffixes),
        ]
        names, specificity = next((lookup for lookup in lookups if lookup[0]), (None, 0))
        if names and len(names) > 1:
            raise DatasetError(
                f"The video name {key!r} is ambiguous: it could be {names[0]} or {names[1]}. "
                "Use the full name."
            )
        if names:
            candidates_by_name.setdefault(names[0], []).append((specificity, key))
    if imported and video_names and not candidates_by_name:
        raise DatasetError(
            f"No video name matches: the file has {min(imported)!r}, and the expected names are "
            f"like {min(video_names)!r}. Check the file's column video, and the selected videos."
        )
    matched = {}
    for name, candidates in candidates_by_name.items():
        (specificity, key), *others = sorted(candidates, reverse=True)
        if others and others[0][0] == specificity:
            raise DatasetError(
                f"Both {others[0][1]!r} and {key!r} match the video {name}. Remove one."
            )
        matched[name] = imported[key]
    return matched


def shorten_video_names(video_names: Sequence[str]) -> list[str]:
    """Remove the directories and the extension from each name that stays unique without them."""
    stems = [_list_path_suffixes(name)[-1] for name in video_names]
    counts = Counter(stem.casefold() for stem in stems)
    return [
        stem if counts[stem.casefold()] == 1 else name
        for stem, name in zip(stems, video_names, strict=True)
    ]


def _list_path_suffixes(video_name: str) -> list[str]:
    """Return the path suffixes without the extension, longest first: a/b.avi gives a/b and b."""
    name = unicodedata.normalize("NFC", video_name)
    stem, dot, extension = name.rpartition(".")
    path = stem if dot + extension.lower() in _EXTENSIONS else name
    components = [part for part in re.split(r"[/\\]", path) if part != "."] or [path]
    return ["/".join(components[start:]) for start in range(len(components))]
