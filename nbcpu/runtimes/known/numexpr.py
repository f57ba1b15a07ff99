"""numexpr's pool. Runs in any process."""

from __future__ import annotations

from nbcpu.runtimes.runtime import Imported


class Numexpr(Imported):
    library = module_name = "numexpr"
    files = works_in = "interpreter"
    size_variables, other_variables = ("NUMEXPR_NUM_THREADS", "OMP_NUM_THREADS"), ("NUMEXPR_MAX_THREADS",)
    resize_code, survives_fork = "numexpr.set_num_threads({})", True

    def size(self) -> int | None:
        return int(self.module.get_num_threads())

    def size_at_load(self) -> int | None:
        return int(self.module.nthreads)

    def resize(self, threads: int) -> None:
        self.module.set_num_threads(min(threads, self.module.MAX_THREADS))
