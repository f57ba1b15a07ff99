"""Read CPython's code objects from another process that runs the same Python. Runs in the sampler."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import types
from dataclasses import dataclass, field

from nbcpu.recording.events import Frame
from nbcpu.recording.interpreter import FREE_THREADED_BUILD
from nbcpu.runtimes.traits import is_loader_wait
from nbcpu.system.process import ReadMemory

_HEADER_BYTES = types.CodeType.__basicsize__
_SIZE_AT = object.__basicsize__  # in bytes, a string or a type; further on in a free-threaded build
_TYPE_AT = _SIZE_AT - 8  # in any object; before it is the count of references, which keeps changing
_TABLE_AT = bytes.__basicsize__ - 1
# In a free-threaded build each thread runs its own copy of the bytecode, and a string's flags begin a byte later.
_IS_FREE_THREADED = FREE_THREADED_BUILD and sys.version_info >= (3, 14)
_STRING, _WIDTH_BIT = struct.Struct(f"{_SIZE_AT}xq8xI"), 8 if _IS_FREE_THREADED else 2
_WORD = struct.Struct("Q")
_MOST_CODES, _MOST_COPIES = 10_000, 4096


@dataclass(slots=True)
class Code:
    """What was read at an address. The names are empty if that was no code object."""

    header: bytes
    file: str = ""
    function: str = ""
    first_line: int = 0
    table_at: int = 0
    table: bytes = b""  # the bytes object with its lines, from its size on
    is_loader_wait: bool = False
    frames: dict[int, Frame] = field(default_factory=dict)  # by instruction


class CodeObjects:
    """Reads raise OSError, OverflowError, ValueError or struct.error where an object has gone."""

    def __init__(self, read_memory: ReadMemory) -> None:
        self._read_memory = read_memory
        self.known: dict[int, Code] = {}  # only guesses, since addresses are reused

    def frame(self, address: int, instruction: int) -> Frame:
        """IPython compiles a cell statement by statement, and the next one may get all the same addresses.

        So this checks what is known against the object's header and its line table.
        """
        code, read = self.known.get(address), self._read_memory
        if not (
            code
            and read(_HEADER_BYTES - _TYPE_AT, address + _TYPE_AT) == code.header
            and read(len(code.table), code.table_at + _SIZE_AT) == code.table
        ):
            code = self.read(address)
        if instruction not in code.frames:
            line = _line_at(code.table[_TABLE_AT - _SIZE_AT :], code.first_line, self._offset(address, instruction))
            code.frames[instruction] = Frame(code.file, code.function, line)
        return code.frames[instruction]

    def word(self, address: int) -> int:
        return int(_WORD.unpack(self._read_memory(8, address))[0])

    def read(self, address: int) -> Code:
        if len(self.known) > _MOST_CODES:
            self.known.clear()
        (layout, names), header = _fields(), self._read_memory(_HEADER_BYTES, address)
        at, code = dict(zip(names, layout.unpack_from(header), strict=True)), Code(header[_TYPE_AT:])
        if self.word(at["type"] + _SIZE_AT + 16) == _HEADER_BYTES:  # the size of that type's objects
            code.file, code.function = self._text(at["file"]), self._text(at["function"])
            code.first_line, code.table_at = at["first_line"], at["table"]
            size = min(self.word(code.table_at + _SIZE_AT), 1 << 20)
            code.table = self._read_memory(_TABLE_AT - _SIZE_AT + size, code.table_at + _SIZE_AT)
            code.is_loader_wait = is_loader_wait(code.file, code.function)
        self.known[address] = code
        return code

    def _offset(self, address: int, instruction: int) -> int:
        """In bytes from the start of the bytecode."""
        if sys.version_info < (3, 11):
            return max(instruction * 2, 0)
        starts = [address + _HEADER_BYTES]
        if _IS_FREE_THREADED:
            copies = self.word(address + _HEADER_BYTES - 8)  # their number, then the address of each
            count = min(self.word(copies), _MOST_COPIES)
            starts += struct.unpack(f"{count}Q", self._read_memory(8 * count, copies + 8))
        return min((instruction - start for start in starts if 0 < start <= instruction), default=0)

    def _text(self, address: int) -> str:
        length, state = _STRING.unpack(self._read_memory(_STRING.size, address))
        width, is_ascii = state >> _WIDTH_BIT & 7, state >> _WIDTH_BIT + 4 & 1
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
