"""What `%threads` can say with no run: a pool too large for its quota or mask, and a pinned main thread."""

from __future__ import annotations

import math

from nbcpu.diagnosis import words
from nbcpu.diagnosis.affinity import explain_mask
from nbcpu.model.cpus import format_cpus
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Pool, ThreadReport


def pool_over_quota(report: ThreadReport) -> Finding | None:
    quota = report.machine.quota
    if quota is None or not (large := _larger_than(report, math.ceil(quota))):
        return None
    limit = f"the quota of {words.count(quota, 'CPU')}"
    return _too_large(
        "cpu-quota", large, limit, "use it up early in each period, and then all stop", max(math.floor(quota), 1)
    )


def pool_over_mask(report: ThreadReport) -> Finding | None:
    main = _main_mask(report)
    bound = any(pool.binding not in (None, "none") for pool in report.pools)
    cpus = len(main if main and not bound else report.machine.allowed)
    if not (large := _larger_than(report, cpus)):
        return None
    return _too_large("oversubscription", large, f"the {words.count(cpus, 'CPU')} that it may use", "take turns", cpus)


def pinned_main_thread(report: ThreadReport) -> Finding | None:
    mask, allowed = _main_mask(report), report.machine.allowed
    if not mask or set(allowed) <= set(mask):
        return None
    cause, fix, set_by = explain_mask(report.env, report.pools, "the kernel")
    everyone = all(thread.affinity == mask for thread in report.threads)  # as `%threads --affinity` leaves it
    chosen = everyone and not set_by
    message = (
        f"{'All threads are' if everyone else 'The main thread is'} confined to CPU {format_cpus(mask)}, of the "
        f"allowed {format_cpus(allowed)}. New threads and child processes, such as loader workers, inherit that."
    ) + ("" if chosen else f" {cause}")
    evidence = {"cpus": list(mask), "allowed": list(allowed), "set_by": set_by}
    return Finding("affinity-narrowed", None, "note" if chosen else "problem", message, evidence, None, fix)


def _main_mask(report: ThreadReport) -> tuple[int, ...] | None:
    return next((thread.affinity for thread in report.threads if thread.owner == "main"), None)


def _larger_than(report: ThreadReport, cpus: int) -> list[Pool]:
    # The inter-op pool starts no thread until TorchScript forks.
    return [pool for pool in report.pools if (pool.threads or 0) > cpus and pool.library != "torch-interop"]


def _too_large(code: str, pools: list[Pool], limit: str, effect: str, fit: int) -> Finding:
    sizes = {pool.library: pool.threads for pool in pools}
    named = words.listed(f"{library} ({threads})" for library, threads in sizes.items())
    message = f"A pool is larger than {limit}. The threads of {named} will {effect}."
    fix = Fix(f"Run `%threads {fit}`, or start with `OMP_NUM_THREADS={fit}`.", Settings(threads=fit))
    return Finding(code, None, "problem", message, {"pools": sizes, "cpus": fit}, None, fix)
