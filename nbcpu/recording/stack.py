"""Read a thread's Python stack from outside its process.

A thread inside would need the GIL, and so would never see the lines that hold it. The layouts are
CPython's own and change with each version, so they are used only after `reads_own_stack` has proved them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import queue
import struct
import sys
import threading
import time
import types
from collections.abc import Sequence
from typing import NamedTuple

from nbcpu.recording.native_stack import NativeStack


class _Layout(NamedTuple):
    to_frame: tuple[int, ...]  # offsets to follow from the thread's state to its innermost frame
    frame: struct.Struct
    code_first: bool  # whether the code comes before the caller in a frame; the instruction is last


_LAYOUTS = {
    (3, 10): _Layout((24,), struct.Struct("24xQQ56xi"), False),
    (3, 11): _Layout((56, 8), struct.Struct("32xQ8xQQ"), True),
    (3, 12): _Layout((56, 0), struct.Struct("QQ40xQ"), True),
    (3, 13): _Layout((72,), struct.Struct("QQ40xQ"), True),
}
_C_FRAME_AT = {(3, 10): 48, (3, 11): 56, (3, 12): 56}
_WORD = struct.Struct("Q")
_HEADER_BYTES = types.CodeType.__basicsize__
_DEEPEST = 5000  # also ends a walk that a changing stack has sent in circles


class Frame(NamedTuple):
    file: str
    function: str
    line: int


class Sighting(NamedTuple):
    """Where the cell was at one moment."""

    line: int
    innermost: Frame | None  # None while the cell's own code runs
    awaits_loader: bool
    without_gil: bool = False


def is_cell(file: str, function: str, cell_file: str, cell_function: str | None) -> bool:
    return file == cell_file and function == (cell_function or "<module>")


def is_loader_wait(file: str, function: str) -> bool:
    return function == "_try_get_data" and file.endswith("dataloader.py")


def thread_state() -> int:
    function = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
    return int(function())


class StackReader:
    """Raises OSError where the memory is closed to us. The target must run the same Python as this process."""

    def __init__(self, pid: int, state: int, file: str, function: str | None, gil: Sequence[int] | None = None) -> None:
        self._layout = _LAYOUTS[sys.version_info[:2]]
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._state, self._file, self._function = state, file, function
        self._gil = gil
        self._native = NativeStack(pid, self._memory)
        self._names: dict[int, tuple[str, str]] = {}  # a freed code object's address is reused, so only a hint
        try:
            self._word(state)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._memory)

    def look(self) -> Sighting | None:
        """None if the cell is not on the stack, or if the stack changed under our eyes."""
        with contextlib.suppress(OSError, OverflowError, ValueError, struct.error):
            sighting = self._walk()
            if sighting is None and self._names:
                self._names.clear()
                sighting = self._walk()
            return sighting
        return None

    def library(self) -> str | None:
        """An estimate of whose code the thread is running, for where perf is denied."""
        with contextlib.suppress(OSError, OverflowError, ValueError, struct.error):
            if len({self._frame(self._innermost()) for _ in range(4)}) > 1:
                return "python"
            offset = _C_FRAME_AT.get(sys.version_info[:2])
            top = self._word(self._state + offset) if offset else self._entry_frame()
            return self._native.library_below(top, self._is_without_gil())
        return None

    def _walk(self) -> Sighting | None:
        without_gil = self._is_without_gil()
        address, innermost, awaits_loader = self._innermost(), None, False
        for _ in range(_DEEPEST):
            if not address:
                break
            code, address, instruction = self._frame(address)
            file, function = self._names.get(code) or self._read_names(code)
            if is_cell(file, function, self._file, self._function):
                frame = self._describe(code, instruction)
                if (frame.file, frame.function) != (file, function) or not frame.line:
                    return None
                return Sighting(frame.line, innermost and self._describe(*innermost), awaits_loader, without_gil)
            if file and function != "<interpreter trampoline>":
                innermost = innermost or (code, instruction)
            awaits_loader |= is_loader_wait(file, function)
        return None

    def _is_without_gil(self) -> bool:
        return self._gil is not None and os.pread(self._memory, 4, self._gil[0]) != struct.pack("I", self._gil[1])

    def _innermost(self) -> int:
        address = self._state
        for offset in self._layout.to_frame:
            address = self._word(address + offset)
        return address

    def _entry_frame(self) -> int:
        """The innermost frame with no code, which the interpreter keeps on the C stack."""
        address = self._innermost()
        for _ in range(_DEEPEST):
            code, caller, _ = self._frame(address)
            if not (self._names.get(code) or self._read_names(code))[0]:
                break
            address = caller
        return address

    def _frame(self, address: int) -> tuple[int, int, int]:
        """Its code, its caller and its instruction."""
        layout = self._layout
        first, second, instruction = layout.frame.unpack(os.pread(self._memory, layout.frame.size, address))
        return (first, second, instruction) if layout.code_first else (second, first, instruction)

    def _read_names(self, code: int) -> tuple[str, str]:
        header, at = os.pread(self._memory, _HEADER_BYTES, code), _code_offsets()
        if len(self._names) > 10_000:
            self._names.clear()
        if self._word(_WORD.unpack_from(header, 8)[0] + 32) != _HEADER_BYTES:  # its type's size: not a code object
            return self._names.setdefault(code, ("", ""))
        file, function = (self._text(_WORD.unpack_from(header, offset)[0]) for offset in (at.file, at.function))
        self._names[code] = file, function
        return file, function

    def _describe(self, code: int, instruction: int) -> Frame:
        file, function = self._read_names(code)
        header, at = os.pread(self._memory, _HEADER_BYTES, code), _code_offsets()
        table = _WORD.unpack_from(header, at.lines)[0]
        lines = os.pread(self._memory, min(self._word(table + 16), 1 << 20), table + bytes.__basicsize__ - 1)
        offset = instruction * 2 if sys.version_info < (3, 11) else instruction - code - _HEADER_BYTES
        return Frame(file, function, _line_at(lines, struct.unpack_from("i", header, at.first_line)[0], max(offset, 0)))

    def _text(self, address: int) -> str:
        length, state = struct.unpack("16xq8xI", os.pread(self._memory, 36, address))
        width, is_ascii = state >> 2 & 7, state >> 6 & 1
        if width not in (1, 2, 4) or not 0 <= length <= 4096:
            raise ValueError("not a string")
        header = "".__sizeof__() - 1 if is_ascii else ("\xe9" * 2).__sizeof__() - 3
        data = os.pread(self._memory, length * width, address + header)
        return data.decode({1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width], "surrogatepass")

    def _word(self, address: int) -> int:
        return int(_WORD.unpack(os.pread(self._memory, 8, address))[0])


class _CodeOffsets(NamedTuple):
    file: int
    function: int
    lines: int
    first_line: int


@functools.cache
def _code_offsets() -> _CodeOffsets:
    """Where a code object keeps each of these, found by looking for known values in one of our own."""
    code = thread_state.__code__.replace(co_firstlineno=0x5A5A5A, co_name="probe")
    header = ctypes.string_at(id(code), _HEADER_BYTES)
    file, function, lines = (
        header.index(_WORD.pack(id(part))) for part in (code.co_filename, code.co_name, code.co_linetable)
    )
    return _CodeOffsets(file, function, lines, header.index(struct.pack("i", 0x5A5A5A)))


@functools.lru_cache(maxsize=4096)
def _line_at(table: bytes, first_line: int, offset: int) -> int:
    code = thread_state.__code__.replace(co_linetable=table, co_firstlineno=first_line)
    line = 0
    for _, end, number in code.co_lines():
        line = number or line  # a loop's jump back has no line of its own
        if offset < end:
            return line
    return 0


@functools.cache
def reads_own_stack() -> bool:
    if sys.version_info[:2] not in _LAYOUTS or sys.implementation.name != "cpython" or sys.platform != "linux":
        return False
    places: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
    done = threading.Event()

    def parked() -> None:
        places.put((thread_state(), sys._getframe().f_lineno + 1))
        done.wait()

    threading.Thread(target=parked, daemon=True).start()
    state, line = places.get()
    try:
        with contextlib.closing(StackReader(os.getpid(), state, parked.__code__.co_filename, "parked")) as reader:
            for _ in range(50):  # until it has come to rest
                sighting = reader.look()
                if sighting and sighting.innermost and (sighting.line, sighting.innermost.function) == (line, "wait"):
                    return True
                time.sleep(0.002)
    except OSError:
        pass
    finally:
        done.set()
    return False
