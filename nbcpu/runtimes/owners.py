"""Attribute a native thread to its runtime. Runs in any process."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Iterator

from nbcpu.runtimes.files import is_named
from nbcpu.runtimes.files import library_name as library_name  # MOVED: runtimes.files
from nbcpu.runtimes.known.torch import with_rpc_workers as with_rpc_workers
from nbcpu.runtimes.registry import kind_of_file, kinds
from nbcpu.runtimes.runtime import Runtime
from nbcpu.system.linux.memory import AddressSpace, Mapping
from nbcpu.system.linux.syscalls import syscall


@functools.lru_cache(maxsize=1024)
def owner_of(name: str, path: str | None) -> str:
    """The owner of a thread that is not a process's main one. `path` is the library that started it."""
    file, kind = (path or "").rpartition("/")[2], kind_of_file(path)
    # Python's threads and a fork-join pool's inherit their creator's name, which may be another runtime's.
    if is_named(r"(lib)?python\d*", file):
        return "python"
    if not kind.fork_join:
        kind = next((named for named in kinds() if name.startswith(named.thread_names)), kind)
    if kind is not Runtime:
        return kind.owner
    return library_name(file) if ".so" in file else "unknown"


# MOVED: all below is in system/linux/thread_stack.py
_PLUMBING = re.compile(r"(libc|libpthread|libstdc\+\+|libc\+\+|libgcc_s|libm|ld)[-.]|\[|$")

# glibc keeps a thread's descriptor at the top of its stack. From the robust-list head in that descriptor,
# its start routine is under 1 KB up, and the outermost stack frames a few KB down.
_DESCRIPTOR_BYTES = 1440
_OUTER_FRAMES_BYTES = 16_384


def is_plumbing(mapping: Mapping) -> bool:
    """The C and C++ libraries, and generated code: every thread runs them, so they name no owner."""
    return bool(_PLUMBING.match(mapping.name))


def descriptor_of(tid: int) -> int | None:
    head, size = ctypes.c_size_t(), ctypes.c_size_t()
    try:
        syscall("get_robust_list", tid, ctypes.addressof(head), ctypes.addressof(size))
    except OSError:
        return None
    return head.value or None


def starting_library(space: AddressSpace, tid: int) -> str | None:
    """The library that holds the thread's start routine or, behind `std::thread`, its outermost frame."""
    descriptor = descriptor_of(tid)
    if descriptor is None:
        return None
    words = struct.iter_unpack("Q", space.read(descriptor, _DESCRIPTOR_BYTES)[: _DESCRIPTOR_BYTES // 8 * 8])
    routine = next(filter(None, (space.code_at(word) for (word,) in words if word)), None)
    if routine is None:
        return None
    if not is_plumbing(routine):
        return routine.path
    return next((code.path for _, _, code in outer_frames(space, descriptor) if not is_plumbing(code)), None)


def outer_frames(space: AddressSpace, descriptor: int) -> Iterator[tuple[int, int, Mapping]]:
    """The code addresses on a thread's stack, outermost first, each with where it is stored and what it points at."""
    bottom = descriptor - _OUTER_FRAMES_BYTES
    data = space.read(bottom, _OUTER_FRAMES_BYTES)
    words = struct.unpack_from(f"{len(data) // 8}Q", data)
    for index in reversed(range(len(words))):
        if words[index] and (code := space.code_at(words[index])):
            yield bottom + 8 * index, words[index], code
