"""Polars's pool, whose size is fixed once it has started. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.runtime import Imported
from nbcpu.system import current_system


class Polars(Imported):
    library = module_name = "polars"
    files = works_in = r"_?polars\w*"
    thread_names, size_variables = ("polars-", "async-executor"), ("POLARS_MAX_THREADS",)
    sized_at_import = counts_quota = True

    def size(self) -> int | None:
        has_started = any(thread.name.startswith("polars-") for thread in current_system().threads())
        return int(self.module.thread_pool_size()) if has_started else None
