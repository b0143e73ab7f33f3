"""The detection of incomplete files: truncated ones, and downloads with zero-filled ranges.

FFmpeg's demuxers skip such damage, and reach the end of the file without an error.
"""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from tubeflow.errors import VideoError
from tubeflow.storage.video.stream_properties import (
    PAUSE_RATIO,
    allows_clock_changes,
    get_declared_duration,
    get_format_name,
)

_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_TS_SYNC_BYTE = 0x47
#: Packet size and sync byte offset of plain, Blu-ray and error-corrected transport streams.
_TS_LAYOUTS = (188, 0), (192, 4), (204, 0)
_PROGRAM_STREAM_PACK_BYTES = 2048
_ZERO_TAIL = bytes(256)
_ZERO_RANGE = bytes(2048)
_MAX_SEARCH_BYTES = 1 << 20


def build_incomplete_error(path: Path, cause: str) -> VideoError:
    """Return the error for a file that lacks part of its data."""
    return VideoError(
        f"{path.name}: the file is {cause}. Copy it again, or re-encode the intact part."
    )


def validate_file_size(path: Path, container: InputContainer, stream: VideoStream) -> None:
    """Raise VideoError if the file ends before its declared size, or within a transport packet."""
    format_name, file_size, declared_size = get_format_name(container), path.stat().st_size, 0
    with path.open("rb") as file:
        if format_name == "mov" and len(entries := stream.index_entries):
            declared_size = entries[-1].pos + entries[-1].size
        elif format_name in _SIZE_READERS:
            declared_size = _SIZE_READERS[format_name](file)
        elif format_name == "mpegts" and not _ends_with_transport_packet(file, file_size):
            raise build_incomplete_error(path, "truncated within a transport packet")
    if declared_size > file_size:
        raise build_incomplete_error(
            path, f"truncated, at {file_size:,} of {declared_size:,} bytes"
        )


def may_end_within_frame(container: InputContainer) -> bool:
    """Return whether this can be one part of a program stream that is split between packs."""
    file_size = container.size or 0
    return get_format_name(container) == "mpeg" and not file_size % _PROGRAM_STREAM_PACK_BYTES


def validate_packets(
    path: Path,
    container: InputContainer,
    stream: VideoStream,
    packets: Iterable[av.Packet],
    fps: float,
) -> Iterator[av.Packet]:
    """Yield all of a stream's `packets`, and raise VideoError where some are missing.

    Zero bytes alone can be padding or silence, and a gap in time alone can be a pause.
    """
    has_raw_audio = any(s.cctx and s.cctx.name.startswith("pcm") for s in container.streams.audio)
    end_offset, end_s, packet_count, is_last_corrupt = 0, None, 0, False
    follows_gap = False
    for packet in packets:
        if packet.size:
            packet_count, is_last_corrupt = packet_count + 1, packet.is_corrupt
            if packet.pts is not None:
                time_s = float(packet.pts * packet.time_base)
                follows_gap |= end_s is not None and time_s - end_s > PAUSE_RATIO / fps
                end_s = time_s if end_s is None else max(end_s, time_s)
            if packet.pos:
                if follows_gap and not has_raw_audio:
                    _validate_skipped_bytes(path, end_offset, packet.pos)
                end_offset, follows_gap = packet.pos + packet.size, False
        yield packet
    if is_last_corrupt and not allows_clock_changes(container):
        raise build_incomplete_error(path, "truncated within a frame")
    if _ends_with_zeros(path) and _ends_early(container, stream, end_s, fps):
        raise build_incomplete_error(path, "incomplete: it ends with zero bytes instead of frames")
    if get_format_name(container) == "avi":
        indexed_count = sum(entry.size > 0 for entry in stream.index_entries)
        if packet_count < indexed_count:
            raise build_incomplete_error(
                path, f"incomplete: it has {packet_count:,} of {indexed_count:,} indexed frames"
            )


def _validate_skipped_bytes(path: Path, start_offset: int, stop_offset: int) -> None:
    if stop_offset - start_offset >= len(_ZERO_RANGE):
        with path.open("rb") as file:
            file.seek(start_offset)
            offset = file.read(min(stop_offset - start_offset, _MAX_SEARCH_BYTES)).find(_ZERO_RANGE)
        if offset >= 0:
            raise build_incomplete_error(
                path,
                f"incomplete: it has zero bytes instead of frames at {start_offset + offset:,}",
            )


def _ends_with_zeros(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_ZERO_TAIL), 0))
        return file.read() == _ZERO_TAIL


def _ends_early(
    container: InputContainer, stream: VideoStream, end_s: float | None, fps: float
) -> bool:
    """Return whether the last timestamp `end_s` is before the declared end, or none is declared."""
    if allows_clock_changes(container) or end_s is None or not container.duration:
        return stream.cctx.name != "rawvideo"
    start_s = float((stream.start_time or 0) * stream.time_base)
    duration_s = float((stream.duration or 0) * stream.time_base) or get_declared_duration(
        container
    )
    if get_format_name(container) == "avi":  # FFmpeg shortens `duration` without an index.
        duration_s = stream.frames / fps
    return end_s - start_s < duration_s - PAUSE_RATIO / fps


def _ends_with_transport_packet(file: BinaryIO, file_size: int) -> bool:
    file.seek(max(file_size - 1024, 0))
    tail = file.read()
    # `validate_packets` reports a tail of zeros.
    return tail.endswith(_ZERO_TAIL) or any(
        set(tail[offset - size :: -size]) == {_TS_SYNC_BYTE} for size, offset in _TS_LAYOUTS
    )


def _read_riff_size(file: BinaryIO) -> int:
    end_offset = 0
    while (header := file.read(8)).startswith(b"RIFF"):  # one chunk for each gigabyte
        chunk_size = int.from_bytes(header[4:], "little")
        if chunk_size == 0xFFFFFFFF:
            return 0
        end_offset = file.tell() + chunk_size
        file.seek(end_offset + chunk_size % 2)
    return end_offset - 8  # some writers include the chunk's header in its size


def _read_matroska_size(file: BinaryIO) -> int:
    header, segment_id, segment = file.read(256).partition(_MATROSKA_SEGMENT_ID)
    if not segment:
        return 0
    field_width = 9 - segment[0].bit_length()
    unknown_size = (1 << 7 * field_width) - 1
    size = int.from_bytes(segment[:field_width]) & unknown_size
    return 0 if size == unknown_size else len(header) + len(segment_id) + field_width + size


def _read_asf_size(file: BinaryIO) -> int:
    properties = file.read(1 << 16).partition(_ASF_FILE_PROPERTIES_GUID)[2]
    is_broadcast = int.from_bytes(properties[72:73]) & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _read_flv_size(file: BinaryIO) -> int:
    size_field = file.read(1 << 12).partition(b"\x00\x08filesize\x00")[2][:8]
    return int(struct.unpack(">d", size_field)[0]) if len(size_field) == 8 else 0


_SIZE_READERS = {
    "avi": _read_riff_size,
    "matroska": _read_matroska_size,
    "asf": _read_asf_size,
    "flv": _read_flv_size,
}
