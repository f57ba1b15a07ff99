"""Set the pools of a live worker, and put them back. Runs in the worker.

OpenBLAS has one size for the process, but OpenMP has one for each thread, so each thread that runs tasks is visited.
"""

from __future__ import annotations

import threading

from nbcpu.clusters.engine import Site
from nbcpu.runtimes.control import Change, apply_live, pool_sizes, set_pool_sizes
from nbcpu.runtimes.survey import describe_pools

_BUSY = "Threads that are running a task keep their OpenMP size until it ends."


class Sizing:
    def __init__(self) -> None:
        self._threads: int | None = None
        self._change: Change | None = None
        self._usual: dict[str, int] = {}  # the sizes without us
        self._own: dict[int, dict[str, int]] = {}  # those that a thread had for itself
        self._changed: set[Site] = set()

    def set(self, site: Site, threads: int | None) -> tuple[str, ...]:
        """Returns a sentence for each thing that could not be set."""
        if threads is None and site not in self._changed:
            return ()
        (self._changed.add if threads else self._changed.discard)(site)
        site.sizing(threads, lambda: self._set_process(threads))
        is_done = all(pool.owner != "openmp" for pool in describe_pools()) or site.in_task_threads(self._set_thread)
        return *(self._change.failures if self._change else ()), *(() if is_done else (_BUSY,))

    def _set_process(self, threads: int | None) -> None:
        if threads == self._threads:
            return
        if self._change:
            self._change.undo()
        self._change, self._threads, self._usual = None, None, pool_sizes()
        if threads:
            self._change, self._threads = apply_live(threads), threads

    def _set_thread(self) -> None:
        """It may run late, so it goes by what is wanted now."""
        threads, sizes, thread = self._threads, pool_sizes(), threading.get_ident()
        if threads:
            self._own.setdefault(thread, {key: size for key, size in sizes.items() if size != threads})
        set_pool_sizes(dict.fromkeys(sizes, threads) if threads else self._usual | self._own.pop(thread, {}))
