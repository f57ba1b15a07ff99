"""CUDA, in whose driver a thread that waits for the GPU spins. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.files import is_named
from nbcpu.runtimes.runtime import Runtime


class Cuda(Runtime):
    library, files, thread_names = "cuda", r"libcuda\w*", ("cuda",)


def is_gpu_driver(library: str) -> bool:
    """For a path, or a library's name in a profile."""
    return is_named("libcuda", library)
