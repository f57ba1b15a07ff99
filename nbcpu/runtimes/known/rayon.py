"""Rayon, the pool of most Rust libraries. Each has its own copy, sized at first use. Runs in any process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
from collections import Counter
from collections.abc import Iterable

from nbcpu.model.threads import Pool
from nbcpu.runtimes.files import library_name
from nbcpu.runtimes.registry import kind_of_file
from nbcpu.runtimes.runtime import Runtime
from nbcpu.system import current_system


class Rayon(Runtime):
    """The copy in a library that has no file of its own here. Its threads are attributed to that library."""

    library, size_variables, counts_quota = "rayon", ("RAYON_NUM_THREADS",), True

    def __init__(self, path: str, workers: int) -> None:
        self.path, self._workers = path, workers

    @classmethod
    def find(cls) -> list[Runtime]:
        return [cls(path, workers) for path, workers in _own_pools(tuple(current_system().thread_ids())).items()]

    def size(self) -> int | None:
        return self._workers

    def describe(self) -> Pool:
        return dataclasses.replace(super().describe(), owner=library_name(self.path or ""))


def count_workers(threads: Iterable[tuple[str, str | None]]) -> Counter[str]:
    """Of threads given by name and starting library, those of each copy. Tokio's serve asynchronous calls."""
    return Counter(path for name, path in threads if path and not name.startswith("tokio-") and _holds_rayon(path))


@functools.lru_cache(maxsize=1)
def _own_pools(tids: tuple[int, ...]) -> Counter[str]:
    """Kept while the threads are the same, because finding their libraries is slow."""
    return count_workers((thread.name, thread.library) for thread in current_system().threads(libraries=True))


@functools.lru_cache(maxsize=256)
def _holds_rayon(path: str) -> bool:
    """A stripped library has no symbol to tell by, but it has the name of the variable that it reads."""
    if kind_of_file(path) is Runtime and ".so" in path and not library_name(path).startswith("libpython"):
        with (
            contextlib.suppress(OSError, ValueError),
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return data.find(Rayon.size_variables[0].encode()) >= 0
    return False
