"""Attribute a native thread to its runtime. Runs in any process."""

from __future__ import annotations

import functools

from nbcpu.runtimes.files import is_named, library_name
from nbcpu.runtimes.known.torch import with_rpc_workers as with_rpc_workers
from nbcpu.runtimes.registry import kind_of_file, kinds
from nbcpu.runtimes.runtime import Runtime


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
