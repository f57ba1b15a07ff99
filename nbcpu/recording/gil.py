"""Find the four bytes that say whether the calling thread holds the GIL, so that the sampler can read them."""

from __future__ import annotations

import ctypes
import struct
import sys


def find_gil_flag(state: int) -> tuple[int, int] | None:
    """Their address, and their value while it is held. `state` is the address of the thread's state.

    No layout is assumed: `string_at` reads with the GIL and `memmove` without, and the difference is the flag.
    """
    in_state = sys.version_info >= (3, 12)  # before that, the runtime points at the holder's state
    try:
        base = state if in_state else ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    except ValueError:
        return None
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
            return base + 4 * index, value
    return None
