"""Discovery and naming of video files, and detection of changed, moved and deleted ones."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tubeflow.errors import ConfigurationError, VideoError
from tubeflow.storage.filesystem import Location, Url, parse_location, read_stamp
from tubeflow.storage.store.paths import SETTINGS_FILE_NAME
from tubeflow.storage.store.schemas import VideoRecord, escape_invalid_utf8
from tubeflow.storage.video import Source, compute_fingerprint
from tubeflow.storage.video.image_sequence import IMAGE_SUFFIXES

VIDEO_SUFFIXES = frozenset({
    ".3g2", ".3gp", ".asf", ".avi", ".divx", ".dv", ".f4v", ".flv", ".m2ts", ".m2v", ".m4v",
    ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".qt", ".ts", ".vob",
    ".webm", ".wmv", ".y4m", ".264", ".265", ".h264", ".h265", ".hevc",
})  # fmt: skip
MAX_CONCURRENT_REQUESTS = 32


def find_videos(
    paths: Iterable[Location | str], stored_records: Mapping[str, VideoRecord] | None = None
) -> list[Source]:
    """Find and name the videos at or under `paths`.

    A video's name is its path relative to the given directory, extended by as many parent
    directories as make it unique.

    Args:
        paths: Video files or URLs, and directories or prefixes to search recursively.
        stored_records: `Store.records`. A stored video retains its name, even after a move.

    Returns:
        The videos, sorted by name.

    Raises:
        ConfigurationError: A path does not exist, or a directory cannot be listed.
    """
    stored_records = stored_records or {}
    depths: dict[Location, int] = {}
    for root in map(resolve_input_location, paths):
        for path, depth in walk_videos(root) if root.is_dir() else [(root, 1)]:
            depths.setdefault(path, depth)
    stored_names = {record.path: video for video, record in stored_records.items()}
    names = {path: name for path in depths if (name := stored_names.get(escape_invalid_utf8(path)))}
    if len(names) < len(depths):
        matched_names = set(names.values())
        other_records = [r for r in stored_records.values() if r.video not in matched_names]
        names |= _match_moved_files([path for path in depths if path not in names], other_records)
        new_depths = {path: depth for path, depth in depths.items() if path not in names}
        # A record that was lost has no path, and its name is that of the video to recompute.
        used_names = {r.video for r in stored_records.values() if r.path or not r.lost_tables}
        names |= _assign_unique_names(new_depths, used_names)
    sources = (Source(name, path) for path, name in names.items())
    return sorted(sources, key=lambda source: source.video)


def is_file_unchanged(source: Source, stored_record: VideoRecord | None) -> bool:
    """Return whether the file's stamp matches the record. No content is read."""
    if not stored_record or not stored_record.fingerprint:
        return False
    try:
        return stored_record.stamp == read_stamp(source.path)
    except OSError:
        return False


def identify_video(source: Source, stored_record: VideoRecord | None = None) -> VideoRecord:
    """Return `stored_record`, or a new record, with the current path, stamp and fingerprint.

    The content is hashed only if the stamp has changed.

    Raises:
        VideoError: The file cannot be read.
    """
    record = stored_record or VideoRecord(source.video, numbering=source.numbering.method)
    try:
        stamp = read_stamp(source.path)
        is_unchanged = record.fingerprint and stamp == record.stamp
        fingerprint = record.fingerprint if is_unchanged else compute_fingerprint(source.path)
    except OSError as error:
        raise VideoError(f"{source.path.name}: cannot be read ({error.strerror})") from error
    path = escape_invalid_utf8(source.path)
    return replace(record, path=path, stamp=stamp, fingerprint=fingerprint)


def find_missing_videos(
    paths: Iterable[Location | str], stored_records: Mapping[str, VideoRecord]
) -> list[str]:
    """Return the sorted names of stored videos under `paths` whose files no longer exist.

    Raises:
        ConfigurationError: A directory is missing or has no video, as when it is not mounted.
    """
    missing_videos = set()
    for root in map(resolve_input_location, paths):
        if root.is_dir():
            existing_paths = {escape_invalid_utf8(path) for path, _ in walk_videos(root)}
            if not existing_paths:
                raise ConfigurationError(
                    f"{root} contains no video, so nothing is pruned. Check that it is mounted."
                )
            prefix = escape_invalid_utf8(root).rstrip(os.sep) + os.sep
            unlisted_records = [
                record
                for record in stored_records.values()
                if record.path.startswith(prefix) and record.path not in existing_paths
            ]
            # A listing can be incomplete, so each absence is confirmed separately.
            locations = locate_videos(unlisted_records)
            missing_videos |= {video for video, location in locations.items() if not location}
    return sorted(missing_videos)


def locate_videos(records: Iterable[VideoRecord]) -> dict[str, Location | None]:
    """Return each video's location by name, or None if its file is known not to exist.

    A URL has its object's current stamp. If the request fails, as it does for a signed URL without
    its signature, it has the record's stamp.
    """

    def locate_object(url: Url, stored_stamp: str) -> Url | None:
        try:
            return url.with_stamp(url.fetch_stamp())
        except FileNotFoundError:
            return url.with_stamp(stored_stamp) if "#" in url.name and url.is_http else None
        except (OSError, ConfigurationError):
            return url.with_stamp(stored_stamp)

    locations: dict[str, Location | None] = {}
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        futures = {}
        for record in records:
            if isinstance(location := record.location, Url):
                futures[record.video] = pool.submit(locate_object, location, record.stamp)
            else:
                locations[record.video] = location if record.path and location.exists() else None
        return locations | {video: future.result() for video, future in futures.items()}


def walk_videos(
    root: Location, include_image_sequences: bool = False
) -> Iterator[tuple[Location, int]]:
    """Yield (path, depth below `root`) for each video, skipping hidden files and stores.

    Args:
        root: The directory to search. Symbolic links are followed.
        include_image_sequences: Also yield each local directory that contains images.

    Raises:
        ConfigurationError: A directory cannot be listed.
    """
    if isinstance(root, Url):
        yield from _walk_objects(root)
        return

    def raise_listing_error(error: OSError) -> None:
        raise ConfigurationError(f"Cannot list {error.filename} ({error.strerror}).") from error

    visited_directories = set()
    for parent, subdirectories, file_names in os.walk(
        root, onerror=raise_listing_error, followlinks=True
    ):
        directory = Path(parent)
        real_path = directory.resolve()
        is_store = "tubes" in subdirectories and SETTINGS_FILE_NAME in file_names
        if real_path in visited_directories or (is_store and directory != root):
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not _is_hidden(name))
        depth = len(directory.parts) - len(root.parts) + 1
        if include_image_sequences and any(
            Path(name).suffix.lower() in IMAGE_SUFFIXES for name in file_names
        ):
            yield directory, depth - 1
        for name in sorted(file_names):
            if _is_video_name(name):
                yield directory / name, depth


def resolve_input_location(value: Location | str) -> Location:
    """Return the absolute path of an input, or its URL with the stamp of a single object.

    Raises:
        ConfigurationError: It does not exist or cannot be accessed, or its URL is unsupported.
    """
    location = parse_location(value)
    if isinstance(location, Url):
        try:
            return location if location.is_dir() else location.with_stamp(read_stamp(location))
        except OSError as error:
            raise ConfigurationError(f"Cannot read {location} ({error.strerror}).") from error
    path = location.expanduser()
    if not str(value) or not path.exists():
        raise ConfigurationError(f"There is no file or directory {str(value)!r}.")
    # A symbolic link to a video is named after the link, not its target.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _is_video_name(name: str) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in VIDEO_SUFFIXES


def _walk_objects(root: Url) -> Iterator[tuple[Url, int]]:
    try:
        stamps = root.list_objects()
    except OSError as error:
        raise ConfigurationError(f"Cannot list {root} ({error.strerror}).") from error
    for key in sorted(stamps):
        *directories, name = key.split("/")
        if _is_video_name(name) and not any(map(_is_hidden, directories)):
            yield (root / key).with_stamp(stamps[key]), len(directories) + 1


def _match_moved_files(
    paths: list[Location], other_records: list[VideoRecord]
) -> dict[Location, str]:
    """Map new paths to the names of `other_records` with the same content and no file."""
    stamps = {}
    for path in paths if other_records else ():
        with suppress(OSError):
            stamps[path] = read_stamp(path)
    new_sizes = {stamp.partition(":")[0] for stamp in stamps.values()}
    candidates = [record for record in other_records if record.stamp.partition(":")[0] in new_sizes]
    locations = locate_videos(candidates)
    records_by_stamp, videos_by_fingerprint, sizes = defaultdict(list), defaultdict(list), set()
    for record in candidates:
        if not locations[record.video]:
            records_by_stamp[record.stamp, record.location.name].append(record)
            videos_by_fingerprint[record.fingerprint].append(record.video)
            sizes.add(record.stamp.partition(":")[0])
    names = {}
    for path, stamp in stamps.items():
        if stamp.partition(":")[0] not in sizes:
            continue
        try:
            matches = records_by_stamp.get((stamp, path.name))
            fingerprint = matches[0].fingerprint if matches else compute_fingerprint(path)
        except OSError:
            continue
        if videos := videos_by_fingerprint[fingerprint]:
            # Among duplicates, prefer the name that is a suffix of the path.
            names[path] = max(videos, key=lambda video: path.as_posix().endswith(f"/{video}"))
            videos.remove(names[path])
    return names


def _assign_unique_names(depths: dict[Location, int], used_names: set[str]) -> dict[Location, str]:
    names = {}
    while depths:
        candidates = {
            path: escape_invalid_utf8("/".join(path.parts[-depth:]))
            if depth < len(path.parts)
            else escape_invalid_utf8(path.as_posix()) + "~" * (depth - len(path.parts))
            for path, depth in depths.items()
        }
        counts = Counter(candidates.values())
        for path, name in candidates.items():
            if name not in used_names and (counts[name] == 1 or depths[path] >= len(path.parts)):
                names[path] = name
                used_names.add(name)
        depths = {path: depth + 1 for path, depth in depths.items() if path not in names}
    return names
