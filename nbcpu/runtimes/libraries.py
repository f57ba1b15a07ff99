"""Pools that threadpoolctl does not see. Each is looked at only if the user has imported its library."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import Any, ClassVar

from nbcpu.model.threads import Ignored, Pool
from nbcpu.runtimes.runtime import Runtime
from nbcpu.runtimes.variables import count_in
from nbcpu.system.linux import procfs
from nbcpu.system.sources import has_procfs


class Imported(Runtime):
    module_name: ClassVar[str]

    def __init__(self, module: Any) -> None:
        self.module = module
        self.path, self.version = os.path.dirname(module.__file__), f"{module.__version__}"


class Torch(Imported):
    library, owner, module_name = "torch", "openmp", "torch"
    size_variables = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")

    def size(self) -> int | None:
        return int(self.module.get_num_threads())

    def resize(self, threads: int) -> None:
        self.module.set_num_threads(threads)

    def describe(self) -> Pool:
        pool = super().describe()
        asked = os.environ.get("OMP_NUM_THREADS", "")
        if pool.sources["threads"].startswith("MKL_NUM_THREADS") and count_in(asked) not in (None, pool.threads):
            overridden = Ignored("OMP_NUM_THREADS", asked, str(pool.threads), "overridden")
            return dataclasses.replace(pool, ignored=(*pool.ignored, overridden))
        return pool


class TorchInterop(Imported):
    library, owner, module_name = "torch-interop", "torch-interop", "torch"
    settable = False  # it can be set only once, which is the user's to spend

    def size(self) -> int | None:
        return int(self.module.get_num_interop_threads())

    def _explain_size(self, size: int | None) -> tuple[str, list[Ignored]]:
        return "default, or torch.set_num_interop_threads", []


class Numba(Imported):
    library, owner, module_name, size_variables = "numba", "numba", "numba", ("NUMBA_NUM_THREADS",)

    def size(self) -> int | None:
        # get_num_threads() would start the pool.
        started = getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False)
        return int(self.module.get_num_threads()) if started else self.size_at_load()

    def size_at_load(self) -> int:
        return int(self.module.config.NUMBA_NUM_THREADS)

    def resize(self, threads: int) -> None:
        self.module.set_num_threads(min(threads, self.size_at_load()))


class OpenCv(Imported):
    library, owner, module_name, size_variables = "opencv", "opencv", "cv2", ("OPENCV_FOR_THREADS_NUM",)

    def size(self) -> int | None:
        return int(self.module.getNumThreads())

    def resize(self, threads: int) -> None:
        self.module.setNumThreads(threads)


class Arrow(Imported):
    library, owner, module_name, size_variables = "pyarrow", "pyarrow", "pyarrow", ("OMP_NUM_THREADS",)

    def size(self) -> int | None:
        return int(self.module.cpu_count())

    def resize(self, threads: int) -> None:
        self.module.set_cpu_count(threads)


class Polars(Imported):
    library, owner, module_name, size_variables = "polars", "polars", "polars", ("POLARS_MAX_THREADS",)
    settable = False

    def size(self) -> int | None:
        # thread_pool_size() would start the pool, and its size is fixed from then on.
        tids = procfs.numbered("/proc/self/task")
        if any(procfs.read_text(f"/proc/self/task/{tid}/comm").startswith("polars-") for tid in tids):
            return int(self.module.thread_pool_size())
        return None

    def _explain_size(self, size: int | None) -> tuple[str, list[Ignored]]:
        if size is None and not has_procfs():  # it may well have started
            return "unknown: asking would start the pool", []
        return super()._explain_size(size)


class Numexpr(Imported):
    library, owner, module_name = "numexpr", "numexpr", "numexpr"
    size_variables = ("NUMEXPR_NUM_THREADS", "OMP_NUM_THREADS")

    def size(self) -> int | None:
        return int(self.module.get_num_threads())

    def size_at_load(self) -> int | None:
        return int(self.module.nthreads)

    def resize(self, threads: int) -> None:
        self.module.set_num_threads(min(threads, self.module.MAX_THREADS))


def imported_runtimes() -> list[Runtime]:
    kinds = (Torch, TorchInterop, Numba, OpenCv, Arrow, Polars, Numexpr)
    modules = [(kind, sys.modules.get(kind.module_name)) for kind in kinds]
    return [
        kind(module) for kind, module in modules if hasattr(module, "__version__") and getattr(module, "__file__", None)
    ]
