"""Which pool a thread's work went through, told by the libraries that it ran in."""

from __future__ import annotations

from nbcpu.diagnosis.facts import Facts, share_in
from nbcpu.model.threads import Pool, Thread

TORCH_DISPATCH = r"libtorch_python|libc10"
_IN_POOL = 0.35  # of a thread's work; a short script spends the rest on its imports
_LARGE_OPERATIONS = 0.85  # below it torch's time is mostly dispatch, which no thread can share
# The libraries in which each pool's work is done.
_WORKS_IN = {
    "torch": r"libtorch_cpu|libmkl|libdnnl|libarm_compute|generated code",
    "openblas": r"lib(scipy_)?openblas",
    "mkl": r"libmkl",
    "blis": r"libblis",
    "opencv": r"cv2|libopencv",
    "polars": r"_?polars",
    "numexpr": r"interpreter$",
    "pyarrow": r"libarrow|libparquet",
}


def pool_at_work(facts: Facts, thread: Thread) -> Pool | None:
    """The pool whose library did the thread's work, in operations large enough to share."""
    pools = facts.pools_of(thread.pid)
    for pool in pools:
        # Seen from outside, torch's pool is its OpenMP runtime.
        stands_for_torch = pool.owner == "openmp" and "/torch" in (pool.path or "") and pool.library != "torch-interop"
        pattern = _WORKS_IN.get("torch" if stands_for_torch else pool.library)
        share = share_in(thread, pattern) if pattern else 0.0
        if share >= _IN_POOL and share >= _LARGE_OPERATIONS * (share + share_in(thread, TORCH_DISPATCH)):
            return pool
    return None


def starved_pool(facts: Facts, thread: Thread) -> Pool | None:
    """The pool of one thread in which this thread did its work."""
    pool, process = pool_at_work(facts, thread), facts.processes.get(thread.pid)
    if not thread.libraries and process and process.rank is not None:  # a rank computes, whatever we could not see
        pool = next((pool for pool in facts.pools_of(thread.pid) if pool.owner == "openmp"), None)
    return pool if pool and pool.threads == 1 else None
