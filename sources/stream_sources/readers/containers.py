"""Telling whether a video file is as long as its container says. To a decoder, a cut looks like the end."""

import os
from pathlib import Path
from typing import IO

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"moof", b"styp", b"sidx", b"mfra")
_MATROSKA_HEADER, _MATROSKA_SEGMENT = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")
_TS_PACKET = 188


def is_cut_short(path: Path) -> bool:
    """False also for formats that state no lengths, such as raw H.264."""
    with path.open("rb") as file:
        size, head = os.fstat(file.fileno()).st_size, file.read(2 * _TS_PACKET + 1)
        if head[::_TS_PACKET] == b"GGG":
            return size % _TS_PACKET != 0
        if head.startswith(_MATROSKA_HEADER):
            return _matroska_end(file, size) > size
        offset = 0
        while offset < size and (length := _length_at(file, offset)):
            offset += length
        return offset > size or 0 < size - offset < 8 <= offset  # or within the next part's heading


def _length_at(file: IO[bytes], offset: int) -> int:
    """The length of an MP4 box or an AVI chunk; 0 if there is neither, or it states none."""
    file.seek(offset)
    head = file.read(16)
    if head.startswith(b"RIFF"):
        return 0 if head[4:8] == b"\xff" * 4 else 8 + int.from_bytes(head[4:8], "little")
    if head[4:8] not in _MP4_BOXES:
        return 0
    return length if (length := int.from_bytes(head[:4])) != 1 else int.from_bytes(head[8:])


def _matroska_end(file: IO[bytes], size: int) -> int:
    """Where the elements end. One of unknown length, as live recorders write them, is looked into."""
    offset = 0
    while offset < size:
        file.seek(offset)
        head = file.read(12).ljust(12, b"\xff")
        name_bytes = 9 - head[0].bit_length()
        if name_bytes > 4 or not head[name_bytes]:  # padding
            break
        length_bytes = 9 - head[name_bytes].bit_length()
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[name_bytes : name_bytes + length_bytes]) & unknown
        offset += name_bytes + length_bytes + (0 if length == unknown else length)
        if head.startswith(_MATROSKA_SEGMENT) and length != unknown:
            break
    return offset
