"""Read a thread's Python stack from outside its process. Runs in the sampler.

A thread inside would need the GIL, and so would never see the lines that hold it. The layouts are
CPython's own and change with each version, so they are used only after `reads_own_stack` has proved them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import struct
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from nbcpu.recording.events import Cell, StackSample, Target
from nbcpu.recording.interpreter import Interpreter, thread_state
from nbcpu.recording.probes.code_objects import CodeObjects
from nbcpu.recording.probes.native_stack import NativeStack
from nbcpu.runtimes.traits import is_loader_wait
from nbcpu.system import System
from nbcpu.system.process import Memory, ReadMemory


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


class StackReader:
    """Of the thread that runs the cell. Its process must run the same Python as this one."""

    def __init__(self, memory: Memory, read: ReadMemory, interpreter: Interpreter, cell: Cell) -> None:
        self._layout, self._read = _LAYOUTS[sys.version_info[:2]], read
        self._state, self._cell_names = interpreter.thread_state, cell.code_names
        self._gil_flag, self._gil_held = interpreter.gil_flag, struct.pack("I", interpreter.gil_held)
        self._native, self._codes = NativeStack(memory, read), CodeObjects(read)
        self._codes.word(self._state)  # raises OSError where the memory opens, but cannot be read
        self.sample()  # the first is the expensive one, as it reads every frame's code

    def sample(self) -> StackSample | None:
        """None if the cell is not on the stack, or if the stack changed while it was read."""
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

    def _walk(self) -> StackSample | None:
        without_gil = self._is_without_gil()
        innermost, awaits_loader = None, False
        for code, instruction, _ in self._frames():
            file, function = self._codes.guess_names(code)
            if (file, function) == self._cell_names:
                frame = self._codes.describe(code, instruction)
                if (frame.file, frame.function) != (file, function) or not frame.line:
                    return None
                return StackSample(
                    frame.line, innermost and self._codes.guess_frame(*innermost), awaits_loader, without_gil
                )
            if file and function != "<interpreter trampoline>":
                innermost = innermost or (code, instruction)
            awaits_loader |= is_loader_wait(file, function)
        return None

    def _is_without_gil(self) -> bool:
        return self._gil_flag is not None and self._read(4, self._gil_flag) != self._gil_held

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
                page = self._read(address - page_at + frame.size, page_at)
            first, second, instruction = frame.unpack_from(page, address - page_at)
            code, caller = (first, second) if code_first else (second, first)
            yield code, instruction, address
            address = caller


@contextlib.contextmanager
def open_stack(system: System, target: Target, interpreter: Interpreter | None) -> Iterator[StackReader | None]:
    """None where there is no cell, or its stack cannot be read from outside."""
    with contextlib.ExitStack() as files:
        reader, memory = None, system.memory(target.pid)
        if memory and interpreter and target.cell and reads_own_stack(system):
            with contextlib.suppress(OSError):
                reader = StackReader(memory, files.enter_context(memory.opened()), interpreter, target.cell)
        yield reader


@functools.cache
def reads_own_stack(system: System) -> bool:
    """Try the layout on a thread of this process that is parked at a known line."""
    if sys.version_info[:2] not in _LAYOUTS or not (memory := system.memory(os.getpid())):
        return False
    places: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
    done = threading.Event()

    def parked() -> None:
        places.put((thread_state(), sys._getframe().f_lineno + 1))
        done.wait()

    threading.Thread(target=parked, daemon=True).start()
    state, line = places.get()
    try:
        with contextlib.suppress(OSError), memory.opened() as read:
            reader = StackReader(memory, read, Interpreter(state), Cell(parked.__code__.co_filename, "", "parked"))
            for _ in range(50):  # until it has come to rest
                stack = reader.sample()
                if stack and stack.innermost and (stack.line, stack.innermost.function) == (line, "wait"):
                    return True
                time.sleep(0.002)
    finally:
        done.set()
    return False
