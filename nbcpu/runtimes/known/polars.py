"""Polars's pool, whose size is fixed once it has started. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.runtime import Imported


class Polars(Imported):
    library = module_name = "polars"
    title = "Polars"
    files = works_in = r"_?polars\w*"
    thread_names, size_variables = ("polars-", "async-executor"), ("POLARS_MAX_THREADS",)
    worker_names = r"polars-\d+"  # other threads with that prefix start at import
    sized_at_import = counts_quota = True

    def size(self) -> int | None:
        return int(self.module.thread_pool_size()) if self.named_workers() else None
