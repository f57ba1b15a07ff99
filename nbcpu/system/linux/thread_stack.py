"""The outermost frames of a thread's C stack, which show the library that started it. Runs in any process."""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Iterator

from nbcpu.system.linux.memory import AddressSpace, Mapping
from nbcpu.system.linux.syscalls import syscall

_COMMON_CODE = re.compile(r"(libc|libpthread|libstdc\+\+|libc\+\+|libgcc_s|libm|ld)[-.]|\[|$")

# glibc keeps a thread's descriptor at the top of its stack. From the robust-list head in that descriptor,
# its start routine is under 1 KB up, and the outermost stack frames a few KB down.
_DESCRIPTOR_BYTES = 1440
_OUTER_FRAMES_BYTES = 16_384


def is_common_code(mapping: Mapping) -> bool:
    """The C and C++ libraries, and generated code: every thread runs them, so they say nothing about it."""
    return bool(_COMMON_CODE.match(mapping.name))


def starting_library(space: AddressSpace, tid: int) -> str | None:
    """The library that holds the thread's start routine or, behind `std::thread`, its outermost frame."""
    descriptor = _descriptor_of(tid)
    if descriptor is None:
        return None
    words = struct.iter_unpack("Q", space.read(descriptor, _DESCRIPTOR_BYTES)[: _DESCRIPTOR_BYTES // 8 * 8])
    routine = next(filter(None, (space.code_at(word) for (word,) in words if word)), None)
    if routine is None:
        return None
    if not is_common_code(routine):
        return routine.path
    return next((code.path for _, _, code in outer_frames(space, tid) if not is_common_code(code)), None)


def outer_frames(space: AddressSpace, tid: int) -> Iterator[tuple[int, int, Mapping]]:
    """The code addresses on a thread's stack, outermost first, each with where it is stored and what it points at."""
    if (descriptor := _descriptor_of(tid)) is None:
        return
    bottom = descriptor - _OUTER_FRAMES_BYTES
    data = space.read(bottom, _OUTER_FRAMES_BYTES)
    words = struct.unpack_from(f"{len(data) // 8}Q", data)
    for index in reversed(range(len(words))):
        if words[index] and (code := space.code_at(words[index])):
            yield bottom + 8 * index, words[index], code


def _descriptor_of(tid: int) -> int | None:
    head, size = ctypes.c_size_t(), ctypes.c_size_t()
    try:
        syscall("get_robust_list", tid, ctypes.addressof(head), ctypes.addressof(size))
    except OSError:
        return None
    return head.value or None
