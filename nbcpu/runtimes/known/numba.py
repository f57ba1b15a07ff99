"""numba's pool for parallel functions. Runs in any process."""

from __future__ import annotations

import sys

from nbcpu.runtimes.known import kmp
from nbcpu.runtimes.runtime import Imported


class Numba(Imported):
    library = module_name = "numba"
    files, resize_code = "workqueue", "numba.set_num_threads({})"
    size_variables, other_variables = ("NUMBA_NUM_THREADS",), ("NUMBA_THREADING_LAYER",)
    sized_at_import = True

    def size(self) -> int | None:
        return int(self.module.get_num_threads()) if _has_started() else self.size_at_load()

    def size_at_load(self) -> int:
        return int(self.module.config.NUMBA_NUM_THREADS)

    def resize(self, threads: int) -> None:
        if _has_started() or not kmp.could_clash():  # this starts the pool, which may run on OpenMP
            self.module.set_num_threads(min(threads, self.size_at_load()))


def _has_started() -> bool:
    return getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False)
