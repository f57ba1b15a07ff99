"""A finding's fix in the terms of Dask or Ray, whose workers the kernel's settings never reach. Runs in the kernel.

Dask's nanny starts workers with OMP_NUM_THREADS, MKL_NUM_THREADS and OPENBLAS_NUM_THREADS from `pre-spawn-environ`,
where each is 1, unless its own environment has them. Ray sets OMP_NUM_THREADS to a task's `num_cpus`, if it is unset.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from nbcpu.diagnosis import words
from nbcpu.model.cluster import Cluster, EngineName, Worker
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.profile import Profile

_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PRE_SPAWN = "distributed.nanny.pre-spawn-environ"


def fix_for(finding: Finding, host: Profile, cluster: Cluster, busy: Sequence[Worker]) -> Fix:
    """It has no settings to try, as a re-run in a new process would not change the workers."""
    cpus, slots = max(math.floor(host.machine.capacity), 1), sum(worker.slots for worker in busy)
    wanted = finding.fix.settings.threads if finding.fix.settings else None
    match finding.code, finding.cause:
        case "oversubscription", _ if finding.evidence.get("pools") and _has_own_knob(finding):
            return general(finding, cluster)
        case "oversubscription", _ if slots <= cpus and not wanted:
            return Fix("The tasks at once fit the CPUs. Let each start fewer threads or processes of its own.")
        case "oversubscription", _:
            slots = min(slots, cpus) if cluster.engine == "Ray" and wanted else slots
            return Fix(for_too_many(cluster, slots, cpus, has_pools=bool(wanted)))
        case "gil-bound", None if cluster.engine == "Ray" or any(worker.slots > 1 for worker in busy):
            return Fix(_for_the_gil(cluster.engine, slots, cpus))
        case "single-core", "pool-size" if wanted and not _has_own_knob(finding):
            return Fix(_for_a_small_pool(cluster.engine, wanted, cpus))
        case "single-core", "serial" if wanted:
            larger = _for_a_small_pool(cluster.engine, wanted, cpus)
            return Fix(f"If that code uses a pool, its one thread is the limit. {larger}")
        case "single-core", "python" | "serial":
            return Fix(f"Split the work into more tasks, so that each of the host's {cpus} CPUs gets some.")
    return general(finding, cluster)


def _has_own_knob(finding: Finding) -> bool:
    """As the pools of Polars and numba have. The fix for one host names it, and the engines do not set it."""
    return bool(set(re.findall(r"\b[A-Z_]+_THREADS\b", finding.fix.text)) - set(_VARIABLES)) or not finding.fix.settings


def general(finding: Finding, cluster: Cluster) -> Fix:
    text = finding.fix.text
    for subject in (words.launch(True), words.launch(False)):
        text = text.replace(f"tart {subject}", "tart the workers")
    if finding.fix.settings and finding.fix.settings.needs_new_process:
        where = f"`{_PRE_SPAWN}`" if cluster.engine == "Dask" else "`runtime_env={'env_vars': {...}}`"
        text += f" {cluster.engine} takes its workers' variables from {where}."
    return Fix(text)


def for_too_many(cluster: Cluster, slots: int, cpus: int, has_pools: bool = True) -> str:
    each, is_dask = max(cpus // slots, 1), cluster.engine == "Dask"
    fewer = f"Keep `n_workers` times `threads_per_worker` at {cpus} on such a host; it is {slots}."
    if not is_dask:
        fewer = "Give each task or actor a `num_cpus` of as many threads as it keeps busy, so that fewer run at once."
    if not has_pools:
        return fewer
    if not is_dask:
        return (
            "Set `num_cpus` to the size of a task's pool, so that fewer run at once. Or let Ray size the pools by "
            "`num_cpus`: leave `OMP_NUM_THREADS` and its like out of `runtime_env` and the nodes' environment. "
            + _try(each, "ray")
        )
    pools = f"Give each pool {words.count(each, 'thread')}: {_pre_spawn(each)}"
    return " ".join([pools, *[fewer] * (slots > cpus), _try(each, "client")])


def recipe(engine: EngineName, threads: int) -> str:
    """Python that gives new workers pools of that size."""
    if engine == "Ray":
        variables = dict.fromkeys(_VARIABLES, str(threads))
        return (
            f"ray.init(runtime_env={{'env_vars': {variables}}})\n"
            f"# Or ask for num_cpus={threads} in each task and actor, which also runs fewer at once."
        )
    return (
        "import os, dask\n"
        f"for name in {_VARIABLES}:\n"
        "    os.environ.pop(name, None)  # it would win, and an earlier LocalCluster has left it here\n"
        f"    dask.config.set({{f'{_PRE_SPAWN}.{{name}}': {threads}}})\n"
        "# Then start the cluster. Workers on other hosts read the same keys from their own dask.yaml."
    )


def _for_the_gil(engine: EngineName, slots: int, cpus: int) -> str:
    if engine == "Ray":
        return (
            "Use several actors, or tasks, in place of one actor's threads (`max_concurrency`), each with `num_cpus=1`."
        )
    count = min(slots, cpus)
    return (
        f"Give each task a process: `n_workers={count}, threads_per_worker=1`, "
        f"or `dask worker --nworkers {count} --nthreads 1`."
    )


def _for_a_small_pool(engine: EngineName, threads: int, cpus: int) -> str:
    if engine == "Ray":
        return (
            f"Ask for the cores: `num_cpus={threads}`. Ray sets `OMP_NUM_THREADS` to it, unless `runtime_env` does; a "
            f"worker that has loaded OpenBLAS already keeps its size, so add `max_calls=1`. {_try(threads, 'ray')}"
        )
    return (
        f"Dask gives every pool one thread. Submit more tasks at once, or {_pre_spawn(threads)} Then keep `n_workers` "
        f"times `threads_per_worker` at {max(cpus // threads, 1)} on such a host. {_try(threads, 'client')}"
    )


def _pre_spawn(threads: int) -> str:
    names = words.listed(f"`{name}`" for name in _VARIABLES)
    return f"set {names} to {threads} in `{_PRE_SPAWN}`, and unset them where the workers are started, as that wins."


def _try(threads: int, name: str) -> str:
    return f"`%threads {threads} --cluster {name}` tries that size on the live workers."
