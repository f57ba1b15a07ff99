"""Find where the calling thread's Python state is, so that the sampler can read it. Runs in any process."""

from __future__ import annotations

import ctypes
import struct
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Interpreter:
    """Addresses in the kernel, from which the sampler reads the cell's stack."""

    thread_state: int
    gil_flag: int | None = None  # four bytes, which hold `gil_held` while that thread has the GIL
    gil_held: int = 0


def thread_state() -> int:
    return int(ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))())


def describe_interpreter() -> Interpreter | None:
    """No layout is assumed for the GIL's flag.

    `string_at` reads with the GIL and `memmove` without, so the flag is the word in which their copies differ.
    """
    if sys.implementation.name != "cpython":
        return None
    state, in_state = thread_state(), sys.version_info >= (3, 12)  # before that, the runtime points at the holder
    try:
        base = state if in_state else ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    except ValueError:
        return Interpreter(state)
    words = struct.Struct("16I" if in_state else "160I")
    copy = ctypes.create_string_buffer(words.size)
    held, released = [], []
    for _ in range(3):
        held.append(words.unpack(ctypes.string_at(base, words.size)))
        ctypes.memmove(copy, base, words.size)
        released.append(words.unpack(copy.raw))
    for index, value in enumerate(held[0]):
        tells = all(each[index] == value for each in held) and all(each[index] != value for each in released)
        if tells and (in_state or value == state & 0xFFFFFFFF):
            return Interpreter(state, base + 4 * index, value)
    return Interpreter(state)
