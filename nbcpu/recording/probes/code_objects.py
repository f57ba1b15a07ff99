"""Read CPython's code objects from another process that runs the same Python. Runs in the sampler."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import types
from typing import NamedTuple

from nbcpu.recording.events import Frame
from nbcpu.system.process import ReadMemory

_HEADER_BYTES = types.CodeType.__basicsize__
_TABLE_AT = bytes.__basicsize__ - 1
_WORD = struct.Struct("Q")
_MOST_CODES = 10_000
_GUESSES_BETWEEN_CHECKS = 100


class _Code(NamedTuple):
    file: str
    function: str
    fields: tuple[int, ...] = ()  # as `_fields` unpacks them
    table_at: int = 0
    table_bytes: int = 0
    first_line: int = 0


class CodeObjects:
    """Reads raise OSError, OverflowError, ValueError or struct.error where an object has gone."""

    def __init__(self, read_memory: ReadMemory) -> None:
        self._read_memory = read_memory
        self._known: dict[int, _Code] = {}
        self._frames: dict[tuple[int, int], Frame] = {}
        self._guesses = 0

    def guess_names(self, address: int) -> tuple[str, str]:
        """Its file and function, or two empty strings for no code object. A guess, as addresses are reused."""
        return (self._known.get(address) or self._read(address))[:2]

    def guess_frame(self, address: int, instruction: int) -> Frame:
        """What `describe` gave lately, which saves two reads."""
        self._guesses += 1
        if self._guesses % _GUESSES_BETWEEN_CHECKS == 0:
            self._frames.clear()
        if (key := (address, instruction)) not in self._frames:
            self._frames[key] = self.describe(address, instruction)
        return self._frames[key]

    def describe(self, address: int, instruction: int) -> Frame:
        code = self._known.get(address)
        if code is None or code.fields != _fields()[0].unpack_from(self._read_memory(_HEADER_BYTES, address)):
            code = self._read(address)
        # IPython compiles a cell statement by statement, and the next one may get all the same addresses.
        data = self._read_memory(_TABLE_AT + code.table_bytes, code.table_at)
        if _WORD.unpack_from(data, 16)[0] != code.table_bytes:
            code = self._read(address)
            data = self._read_memory(_TABLE_AT + code.table_bytes, code.table_at)
        offset = instruction * 2 if sys.version_info < (3, 11) else instruction - address - _HEADER_BYTES
        return Frame(code.file, code.function, _line_at(data[_TABLE_AT:], code.first_line, max(offset, 0)))

    def forget(self) -> bool:
        """Drop the guesses, and say whether there were any."""
        known, self._known, self._frames = self._known, {}, {}
        return bool(known)

    def word(self, address: int) -> int:
        return int(_WORD.unpack(self._read_memory(8, address))[0])

    def _read(self, address: int) -> _Code:
        if len(self._known) > _MOST_CODES:
            self._known.clear()
        layout, names = _fields()
        fields = layout.unpack_from(self._read_memory(_HEADER_BYTES, address))
        at, code = dict(zip(names, fields, strict=True)), _Code("", "")
        if self.word(at["type"] + 32) == _HEADER_BYTES:  # the size of that type's objects
            file, function, size = self._text(at["file"]), self._text(at["function"]), self.word(at["table"] + 16)
            code = _Code(file, function, fields, at["table"], min(size, 1 << 20), at["first_line"])
        self._known[address] = code
        return code

    def _text(self, address: int) -> str:
        length, state = struct.unpack("16xq8xI", self._read_memory(36, address))
        width, is_ascii = state >> 2 & 7, state >> 6 & 1
        if width not in (1, 2, 4) or not 0 <= length <= 4096:
            raise ValueError("not a string")
        header = "".__sizeof__() - 1 if is_ascii else ("\xe9" * 2).__sizeof__() - 3
        data = self._read_memory(length * width, address + header)
        return data.decode({1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width], "surrogatepass")


@functools.cache
def _fields() -> tuple[struct.Struct, list[str]]:
    """The fields that we need and their names, found by looking for known values in a code object of our own."""
    code = _BLANK.replace(co_firstlineno=0x5A5A5A, co_name="probe")
    header = ctypes.string_at(id(code), _HEADER_BYTES)
    parts = {"type": types.CodeType, "file": code.co_filename, "function": code.co_name, "table": code.co_linetable}
    places = [(header.index(_WORD.pack(id(part))), "Q", name) for name, part in parts.items()]
    places = sorted([*places, (header.index(struct.pack("i", code.co_firstlineno)), "i", "first_line")])
    layout = "="
    for offset, kind, _ in places:
        layout += f"{offset - struct.calcsize(layout)}x{kind}"
    return struct.Struct(layout), [name for _, _, name in places]


@functools.lru_cache(maxsize=4096)
def _line_at(table: bytes, first_line: int, offset: int) -> int:
    line = 0
    for _, end, number in _BLANK.replace(co_linetable=table, co_firstlineno=first_line).co_lines():
        line = number or line  # a loop's jump back has no line of its own
        if offset < end:
            return line
    return 0


_BLANK = compile("pass", "<blank>", "exec")
