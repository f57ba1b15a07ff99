"""Whose a native thread is. Pool workers inherit their creator's name, so the name alone seldom tells."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import re
import struct
from collections.abc import Iterator, Sequence

from nbcpu.model.threads import Thread
from nbcpu.system.linux.memory import AddressSpace, Mapping
from nbcpu.system.linux.syscalls import syscall

_BY_NAME = {
    r"PTThreadPool": "torch-interop",
    r"pt_autograd": "torch-autograd",
    r"CaffeTaskThread|TP_|pt_rpc|pt_tensorpipe|tensorpipe": "torch-rpc",
    r"pt_gloo|gloo_|pt_tcpstore|pt_nccl|NCCL": "torch-distributed",
    r"cuda": "cuda",
    r"ZMQbg": "zeromq",
    r"polars-|async-executor": "polars",
    r"jemalloc_bg": "jemalloc",
    r"tf_": "xla",
}
_BY_LIBRARY = {
    r"libgomp|libi?omp|libvcomp": "openmp",
    r"lib(scipy_)?openblas": "openblas",
    r"libpython|python[0-9.]*$": "python",
    r"libtorch|libc10": "torch",
    r"libzmq|_zmq": "zeromq",
    r"libarrow": "pyarrow",
    r"cv2|libopencv": "opencv",
    r"interpreter\.cpython": "numexpr",
    r"workqueue\.cpython": "numba",
    r"libtbb": "tbb",
    r"libblis": "blis",
    r"_?polars": "polars",
    r"(lib)?onnxruntime": "onnxruntime",
    r"libcuda": "cuda",
    r"tokenizers": "tokenizers",
}
_PLUMBING = re.compile(r"(libc|libpthread|libstdc\+\+|libc\+\+|libgcc_s|libm|ld)[-.]|\[|$")

# glibc keeps a thread's descriptor at the top of its stack. From the robust-list head in that descriptor,
# its start routine is under 1 KB up, and the outermost stack frames a few KB down.
_DESCRIPTOR_BYTES = 1440
_OUTER_FRAMES_BYTES = 16_384


@functools.lru_cache(maxsize=1024)
def owner_of(name: str, runtime: str | None) -> str:
    """The owner of a thread that is not a process's main one. `runtime` is the library that started it."""
    file = (runtime or "").rpartition("/")[2]
    by_library = next((owner for pattern, owner in _BY_LIBRARY.items() if re.match(pattern, file)), None)
    if by_library in ("openmp", "openblas", "python"):
        return by_library
    by_name = next((owner for pattern, owner in _BY_NAME.items() if re.match(pattern, name)), None)
    return by_name or by_library or (library_name(file) if ".so" in file else "unknown")


def with_rpc_workers(threads: Sequence[Thread]) -> tuple[Thread, ...]:
    """RPC runs its requests on a pool with torch's general name, which is RPC's only beside RPC's own threads."""
    serving = {thread.pid for thread in threads if thread.owner == "torch-rpc"}
    return tuple(
        dataclasses.replace(thread, owner="torch-rpc")
        if thread.pid in serving and thread.owner == "torch" and thread.name == "pt_thread_pool"
        else thread
        for thread in threads
    )


@functools.lru_cache(maxsize=1024)
def library_name(path: str) -> str:
    """`libgomp` for `/x/libgomp-e985bcbb.so.1.0.0`."""
    file = path.rpartition("/")[2]
    return re.sub(r"(-r0)?-[0-9a-f]{8}\b.*|\.(so|cpython|abi3)\b.*", "", file) or "generated code"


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
