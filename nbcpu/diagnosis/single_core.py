"""single-core: one core works, and why the others do not."""

from __future__ import annotations

import math
import re

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, cpu_of, share_in
from nbcpu.diagnosis.pool_use import TORCH_DISPATCH, pool_at_work, starved_pool
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Pool, Thread

GPU_BOUND = 0.85
_CORES_A_GPU = 1.5  # the thread that waits for a GPU, and its helpers
_ONE_CORE = (0.6, 1.25)
_ONE_THREAD = 0.8  # of the CPU time
_IN_PYTHON = 0.5  # of that thread's work
# Pools of one matter where their callers each work this long, and together for these shares of the CPU and wall time.
_CALLER_S, _CALLERS_CPU, _CALLERS_WALL = 0.2, 0.5, 0.3
_SPARE_CORE = 0.6  # so much of another core must have been idle
_SPARE_FOR_EACH = 0.75  # and so much for each, where several processes work
_LEAST_IDLE_S = 0.3
_KEPT_BUSY = 0.8  # of a small pool's threads, with as much again left idle
_RESIZE = {
    "torch": "torch.set_num_threads({})",
    "opencv": "cv2.setNumThreads({})",
    "pyarrow": "pyarrow.set_cpu_count({})",
}


def single_core(facts: Facts) -> Finding | None:
    busiest = max(facts.busy, key=lambda thread: thread.cpu_s or 0.0, default=None)
    cores = facts.cpu_s / facts.wall_s
    gpus = sum(gpu.ours is not False for gpu in facts.profile.gpus)
    if (facts.gpu_share or 0.0) >= GPU_BOUND and cores < _CORES_A_GPU * gpus:
        return _gpu_bound(facts)
    if busiest is None:
        return None
    if finding := _pools_of_one(facts):
        return finding
    if not (_ONE_CORE[0] <= cores <= _ONE_CORE[1] and (busiest.cpu_s or 0.0) >= _ONE_THREAD * facts.cpu_s):
        return _small_pool(facts)
    return _serial(facts, busiest) if facts.capacity > 1 else None


def _pools_of_one(facts: Facts) -> Finding | None:
    starved = [
        (thread, starved_pool(facts, thread)) for thread in facts.busy if not thread.name.startswith("pt_data_worker")
    ]
    found = [(thread, pool) for thread, pool in starved if pool and (thread.cpu_s or 0.0) >= _CALLER_S]
    threads = [thread for thread, _ in found]
    if not found or cpu_of(threads) < max(_CALLERS_CPU * facts.cpu_s, _CALLERS_WALL * facts.wall_s):
        return None
    pool, running = found[0][1], max(facts.most_at_once(threads), 1)
    active_s, source = max(facts.active_s(threads), facts.stretch_s), pool.sources.get("threads", "unknown")
    # Libraries leave a core's second thread idle on purpose, and so does one process for each core.
    cores = len(facts.machine.allowed_physical if running > 1 or source == "default" else facts.allowed)
    spare = max(min(min(facts.capacity, cores) - running, facts.idle_s() / active_s), 0.0)
    if running > 1 and spare < _SPARE_FOR_EACH * running:
        return None  # the work is shared among processes, as it should be
    library = "torch" if "/torch" in (pool.path or "") else pool.library
    names = words.listed(facts.name_of(thread.pid) for thread in threads)
    message = "Only one core worked" if running == 1 else f"One core each worked for {names}"
    message += f", because the pool of {library} has one thread. Its size: {words.source(source)}."
    if source == "OMP_NUM_THREADS=1" and any(process.rank is not None for process in facts.profile.processes):
        message += " torchrun sets that for every rank, unless you set it yourself."
    evidence = {"library": library, "threads": 1, "source": source, "processes": running, "idle_cores": spare}
    if spare < _SPARE_CORE:
        fix = Fix("No other core was free, within the mask and the quota, so a larger pool would not help now.")
        return Finding("single-core", "pool-size", "note", message, evidence, 0.0, fix)
    message += f" Meanwhile {words.amount(spare)} of {words.count(facts.capacity, 'allowed CPU')} stood idle."
    fix = _grow_pool(facts, library, source, threads, running)
    severity = "problem" if spare * active_s >= _LEAST_IDLE_S else "note"
    return Finding("single-core", "pool-size", severity, message, evidence, spare * active_s, fix)


def _grow_pool(facts: Facts, library: str, source: str, threads: list[Thread], running: int) -> Fix:
    variable = source.partition("=")[0] if "=" in source and " " not in source else "OMP_NUM_THREADS"
    if variable == "OMP_THREAD_LIMIT":
        text = f"Start {facts.launch} without `{variable}`: it caps every team, whatever `get_num_threads()` says."
        return Fix(text, Settings(env={variable: None}))
    each = max(math.floor(min(facts.capacity, len(facts.machine.allowed_physical)) / running), 2)
    live = _RESIZE.get(library, "%threads {}" if facts.in_kernel else "")
    text = f"Start {facts.launch} with `{variable}={each}`" + (f", or run `{live.format(each)}`." if live else ".")
    if source.startswith("set") and live:  # a call would override the variable again
        text = f"Change the call that set it, or run `{live.format(each)}`."
    pinned = any(len(thread.affinity or facts.allowed) < each for thread in threads)
    return Fix(text, Settings(threads=each, affinity="all" if pinned else None))


def _small_pool(facts: Facts) -> Finding | None:
    """A pool of several threads that is kept busy, on a machine with room for twice as many."""
    cores = math.floor(min(facts.capacity, len(facts.machine.allowed_physical)))
    if len(facts.working_teams) != 1 or (pool := facts.working_teams[0].pool) is None:
        return None
    size = len(facts.working_teams[0].workers) + 1
    is_busy = (facts.summary.work_s or 0.0) >= _KEPT_BUSY * size * facts.wall_s
    if not is_busy or 2 * size > cores or facts.idle_s() < _KEPT_BUSY * facts.cpu_s:
        return None
    source = pool.sources.get("threads", "unknown")
    message = (
        f"The pool of {pool.library} kept its {size} threads busy, on {cores} cores. Its size: {words.source(source)}."
    )
    evidence = {"library": pool.library, "threads": size, "source": source, "idle_cores": cores - size}
    fix = Fix(f"If the other cores are yours to use, try {cores} threads.", Settings(threads=cores))
    return Finding("single-core", "pool-size", "note", message, evidence, (cores - size) * facts.wall_s, fix)


def _serial(facts: Facts, thread: Thread) -> Finding:
    python = share_in(thread, f"python$|{TORCH_DISPATCH}")
    library = max(thread.libraries, key=thread.libraries.__getitem__, default=None)
    runs_the_cell = thread.pid == facts.root and thread.owner == "main"
    line = max(facts.profile.lines if runs_the_cell else (), key=lambda line: line.wall_s, default=None)
    where = f" Most of the time is in {words.line_and_frame(line)}." if line else ""
    evidence = {"library": library, "python_share": python if library else None, "line": line.line if line else None}
    estimated = "" if facts.profile.sources == "perf" else "an estimated "
    if python >= _IN_PYTHON or library == "python":
        message = f"One core worked, {estimated}{words.percent(python)} of it in the Python interpreter.{where}"
        fix = Fix("More threads will not help. Work on whole arrays or larger batches, or use several processes.")
        return Finding("single-core", "python", "note", message, evidence, facts.idle_s(), fix)
    pool = pool_at_work(facts, thread)
    if library is None:
        message = f"One core worked; whether in Python or in native code could not be seen.{where}"
    elif pool:
        message = f"One core worked, although the pool of {pool.library} has {pool.threads or 'more'} threads."
        message += f" These operations are too small to share, or have no parallel version.{where}"
    else:
        share = words.percent(share_in(thread, re.escape(library)))
        message = f"One core worked, in code that uses no pool ({estimated}{share} in {library}).{where}"
    return Finding("single-core", "serial", "note", message, evidence, facts.idle_s(), _serial_fix(facts, thread, pool))


def _serial_fix(facts: Facts, thread: Thread, at_work: Pool | None) -> Fix:
    small = [
        pool
        for pool in facts.pools_of(thread.pid)
        if pool.threads == 1 and pool.owner in ("openmp", "openblas") and pool.settable
    ]
    if small and not at_work:  # an extension may use OpenMP without showing it
        text = f"If that code uses {small[0].library}, its pool of one thread is the limit."
        return Fix(text, Settings(threads=max(facts.whole_cpus, 2)))
    return Fix("More threads in the pools will not help. Split the work yourself, over threads or processes.")


def _gpu_bound(facts: Facts) -> Finding:
    wait_s = facts.summary.gpu_wait_s
    message = f"The GPU is the limit: it was busy {words.percent(facts.gpu_share or 0.0)} of the time."
    if wait_s:
        message += (
            f" {words.percent(wait_s, facts.cpu_s)} of the CPU time only waited for it, since CUDA spins by default."
        )
    fix = Fix("More CPU threads will not help. To free the core, wait on a `torch.cuda.Event(blocking=True)`.")
    return Finding(
        "single-core", "gpu", "note", message, {"gpu_share": facts.gpu_share, "gpu_wait_s": wait_s}, wait_s or 0.0, fix
    )
