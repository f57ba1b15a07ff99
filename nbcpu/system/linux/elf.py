"""Find the variables that a shared library does not export, by the symbol table in its file. Runs in any process."""

from __future__ import annotations

import contextlib
import functools
import mmap
import re
import struct

_SECTION = struct.Struct("<4xI16xQQI20x")  # kind, offset, size, and the section with its names
_SYMBOL = struct.Struct("<I4xQ8x")  # name and address
_SEGMENT = struct.Struct("<II8xQ16xQ8x")  # kind, flags, address, and size in memory
_SYMBOL_TABLE, _LOADED, _WRITABLE = 2, 1, 2
_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian


@functools.cache
def symbols(path: str, prefix: str) -> dict[str, int]:
    """Those whose names begin so, with their addresses from the library's base. Empty for a stripped or odd file."""
    with (
        contextlib.suppress(OSError, ValueError, IndexError, struct.error),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        if data[:6] == _MAGIC:
            return _search(data, prefix)
    return {}


@functools.cache
def writable_segments(path: str) -> list[tuple[int, int]]:
    """Where each starts from the library's base, rounded down to a word, and its size with the zero-filled part."""
    with contextlib.suppress(OSError, struct.error), open(path, "rb") as file:
        magic, first, count = struct.unpack("<6s26xQ16xH", file.read(58))
        if magic == _MAGIC:
            file.seek(first)
            segments = _SEGMENT.iter_unpack(file.read(count * _SEGMENT.size))
            writable = [(start, size) for kind, flags, start, size in segments if kind == _LOADED and flags & _WRITABLE]
            return [(start - start % 8, size + start % 8) for start, size in writable]
    return []


def _search(data: mmap.mmap, prefix: str) -> dict[str, int]:
    first, count = struct.unpack_from("<40xQ12xH", data)
    sections = list(_SECTION.iter_unpack(data[first : first + count * _SECTION.size]))
    for kind, offset, size, link in sections:
        if kind == _SYMBOL_TABLE:
            _, text_at, text_size, _ = sections[link]
            matches = re.finditer(re.escape(prefix.encode()) + rb"\w*(?=\0)", data[text_at : text_at + text_size])
            names = {match.start(): match[0].decode() for match in matches}
            table = _SYMBOL.iter_unpack(data[offset : offset + size])
            return {names[name]: address for name, address in table if name in names}
    return {}
