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
    **dict.fromkeys([(3, 13), (3, 14), (3, 15)], _Layout((72,), struct.Struct("QQ40xQ"), True)),
}
_UNTAGGED = ~3  # from 3.14 on, a frame keeps flags in the lowest bits of its code's address
_C_FRAME_AT = {(3, 10): 48, (3, 11): 56, (3, 12): 56}
_TORN = (OSError, OverflowError, ValueError, struct.error)  # what reading a stack that changes can raise
_PAGE_BYTES, _WORD = 4096, struct.Struct("Q")
_CHECK_INNERMOST_EVERY = 8  # samples; its code is seldom replaced, and a check takes two reads
_DEEPEST = 5000  # also ends a walk that a changing stack has sent in circles


class StackReader:
    """Of the thread that runs the cell. Its process must run the same Python as this one."""

    def __init__(self, memory: Memory, read: ReadMemory, interpreter: Interpreter, cell: Cell) -> None:
        self._layout, self._read = _LAYOUTS[sys.version_info[:2]], read
        self._state, self._cell_names = interpreter.thread_state, cell.code_names
        self._gil_flag, self._gil_held = interpreter.gil_flag, struct.pack("I", interpreter.gil_held)
        self._native, self._codes = NativeStack(memory, read), CodeObjects(read)
        self._walks = 0
        self._codes.word(self._state)  # raises OSError where the memory opens, but cannot be read
        self.sample()  # the first is the expensive one, as it reads every frame's code

    def sample(self) -> StackSample | None:
        """None if the cell is not on the stack, or if the stack changed while it was read."""
        try:
            if (stack := self._walk()) or not self._codes.known:
                return stack
            self._codes.known.clear()  # the cell's code may now be where other code was
            return self._walk()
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
        """This runs with cold caches at each sample, so it passes through as little code as it can."""
        without_gil, codes, (cell_file, cell_function) = self._is_without_gil(), self._codes, self._cell_names
        innermost, awaits_loader = None, False
        for address, instruction, _ in self._frames():
            code = codes.known.get(address) or codes.read(address)
            if code.function == cell_function and code.file == cell_file:
                file, function, line = codes.frame(address, instruction)
                if function != cell_function or file != cell_file or not line:
                    return None
                return StackSample(line, innermost, awaits_loader, without_gil)
            if innermost is None and code.file and code.function != "<interpreter trampoline>":
                self._walks += 1
                known = code.frames.get(instruction) if self._walks % _CHECK_INNERMOST_EVERY else None
                innermost = known or codes.frame(address, instruction)
            awaits_loader |= code.is_loader_wait
        return None

    def _is_without_gil(self) -> bool:
        return self._gil_flag is not None and self._read(4, self._gil_flag) != self._gil_held

    def _entry_frame(self) -> int:
        """The innermost frame with no code, which the interpreter keeps on the C stack."""
        codes = self._codes
        return next((at for code, _, at in self._frames() if not (codes.known.get(code) or codes.read(code)).file), 0)

    def _frames(self) -> Iterator[tuple[int, int, int]]:
        """Each frame's code, instruction and address, innermost first. Callers mostly lie below, on the same page."""
        (to_frame, frame, code_first), read, address = self._layout, self._read, self._state
        for offset in to_frame:
            (address,) = _WORD.unpack(read(8, address + offset))
        page, page_at, highest, depth = b"", 0, 0, 0
        while address and depth < _DEEPEST:
            if not page_at <= address <= highest:
                page_at, highest = address & -_PAGE_BYTES, address
                page = read(address - page_at + frame.size, page_at)
            first, second, instruction = frame.unpack_from(page, address - page_at)
            yield first & _UNTAGGED if code_first else second, instruction, address
            address, depth = second if code_first else first, depth + 1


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
