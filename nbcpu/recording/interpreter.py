"""Whether a Python has a GIL, and where the calling thread's state is for the sampler to read. Runs in any process."""

from __future__ import annotations

import ctypes
import os
import re
import struct
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

FREE_THREADED_BUILD = "t" in getattr(sys, "abiflags", "")
# The end of the path of a free-threaded Python's program, library or extension.
_FREE_THREADED = re.compile(r"(python3\.?\d+t|\.cp(ython-)?3\d+t-[\w-]+)(\.(so[.\d]*|dylib|dll|exe|pyd))?$")


@dataclass(frozen=True)
class Interpreter:
    """Addresses in the kernel, from which the sampler reads the cell's stack."""

    thread_state: int
    gil_flag: int | None = None  # four bytes, which hold `gil_held` while that thread has the GIL
    gil_held: int = 0


def is_free_threaded() -> bool:
    """Whether this process runs without a GIL now. An import can turn it on, for good."""
    return not getattr(sys, "_is_gil_enabled", lambda: True)()


def may_be_free_threaded(libraries: Iterable[str], env: Mapping[str, str]) -> bool:
    """For another process, by the files that it has mapped and its starting environment."""
    ours = os.path.realpath(sys.executable) if FREE_THREADED_BUILD else None  # its name need not tell
    return env.get("PYTHON_GIL") != "1" and any(path == ours or _FREE_THREADED.search(path) for path in libraries)


def thread_state() -> int:
    return int(ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))())


def describe_interpreter() -> Interpreter | None:
    """No layout is assumed for the GIL's flag. With no GIL, it is the one that says whether the thread runs Python.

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
