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
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbcpu.recording.code_objects import CodeObjects, Frame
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
_TORN = (OSError, OverflowError, ValueError, struct.error)  # what reading a stack that changes can raise
_PAGE_BYTES = 4096
_DEEPEST = 5000  # also ends a walk that a changing stack has sent in circles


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
        self._gil = (gil[0], struct.pack("I", gil[1])) if gil else None
        self._native = NativeStack(pid, self._memory)
        self._codes = CodeObjects(self._memory)
        try:
            self._codes.word(state)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._memory)

    def look(self) -> Sighting | None:
        """None if the cell is not on the stack, or if the stack changed under our eyes."""
        try:
            return self._walk() or (self._walk() if self._codes.forget() else None)
        except _TORN:
            return None

    def library(self) -> str | None:
        """An estimate of whose code the thread is running, for where perf is denied."""
        with contextlib.suppress(*_TORN):
            if len({next(self._frames(), None) for _ in range(4)}) > 1:
                return "python"
            offset = _C_FRAME_AT.get(sys.version_info[:2])
            top = self._codes.word(self._state + offset) if offset else self._entry_frame()
            return self._native.library_below(top, self._is_without_gil())
        return None

    def _walk(self) -> Sighting | None:
        without_gil = self._is_without_gil()
        innermost, awaits_loader = None, False
        for code, instruction, _ in self._frames():
            file, function = self._codes.guess_names(code)
            if is_cell(file, function, self._file, self._function):
                frame = self._codes.describe(code, instruction)
                if (frame.file, frame.function) != (file, function) or not frame.line:
                    return None
                return Sighting(frame.line, innermost and self._codes.describe(*innermost), awaits_loader, without_gil)
            if file and function != "<interpreter trampoline>":
                innermost = innermost or (code, instruction)
            awaits_loader |= is_loader_wait(file, function)
        return None

    def _is_without_gil(self) -> bool:
        return self._gil is not None and os.pread(self._memory, 4, self._gil[0]) != self._gil[1]

    def _innermost(self) -> int:
        address = self._state
        for offset in self._layout.to_frame:
            address = self._codes.word(address + offset)
        return address

    def _entry_frame(self) -> int:
        """The innermost frame with no code, which the interpreter keeps on the C stack."""
        return next((at for code, _, at in self._frames() if not self._codes.guess_names(code)[0]), 0)

    def _frames(self) -> Iterator[tuple[int, int, int]]:
        """Each frame's code, instruction and address, innermost first. Callers mostly lie below, on the same page."""
        (_, frame, code_first), address = self._layout, self._innermost()
        page, page_at, highest = b"", 0, 0
        for _ in range(_DEEPEST):
            if not address:
                return
            if not page_at <= address <= highest:
                page_at, highest = address & -_PAGE_BYTES, address
                page = os.pread(self._memory, address - page_at + frame.size, page_at)
            first, second, instruction = frame.unpack_from(page, address - page_at)
            code, caller = (first, second) if code_first else (second, first)
            yield code, instruction, address
            address = caller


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
