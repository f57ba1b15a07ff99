"""Arrow's pool for computing. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.runtime import Imported


class Arrow(Imported):
    library = module_name = "pyarrow"
    files, works_in = r"libarrow\w*", r"libarrow\w*|libparquet"
    size_variables, resize_code = ("OMP_NUM_THREADS",), "pyarrow.set_cpu_count({})"

    def size(self) -> int | None:
        return int(self.module.cpu_count())

    def resize(self, threads: int) -> None:
        self.module.set_cpu_count(threads)
