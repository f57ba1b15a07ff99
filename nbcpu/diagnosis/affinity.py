"""affinity-narrowed: busy threads are confined to some CPUs while others idle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, cpu_of, wait_of
from nbcpu.diagnosis.pool_use import starved_pool
from nbcpu.diagnosis.runtimes import openmp_runtimes
from nbcpu.model.cpus import format_cpus
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Pool, Thread

_QUEUEING = 0.25  # of their CPU time; one thread bound to each core queues for about 1%
_FULL = 0.75  # of the CPUs in a mask
_SATURATED = 0.9  # where queueing is unknown, only CPUs this full show it
_MOSTLY_IDLE = 0.5  # others' load on the CPUs outside the allowed ones
_NEARLY_ALL = 0.9  # of the CPU time
# The idle time that is worth a finding: over the confined threads' CPU time, and over everyone's.
_CROWDED_LOSS, _SHRUNK_LOSS, _LOSS_OF_ALL = 0.2, 0.25, 0.1
_NAMED = 0.05  # of one busy thread's time: a process with less is left out of the message
_LEAST_S = 0.1
_BINDERS = ("GOMP_CPU_AFFINITY", "OMP_PROC_BIND", "OMP_PLACES", "KMP_AFFINITY", "KMP_HW_SUBSET")


def affinity_narrowed(facts: Facts) -> Finding | None:
    confined = [thread for thread in facts.busy if thread.affinity and not facts.allowed <= set(thread.affinity)]
    return _crowded(facts, confined) or _shrunk(facts, confined)


def narrowed_from_outside(facts: Facts) -> Finding | None:
    outside = {place.cpu for place in facts.machine.cpus} - facts.allowed
    whole_s = len(outside) * facts.wall_s
    wants_more = bool(facts.working_teams) or wait_of(facts.busy) > _QUEUEING * facts.cpu_s or len(facts.allowed) == 1
    if not (outside and wants_more and facts.cpu_s > _FULL * len(facts.allowed) * facts.wall_s):
        return None
    if any(core.other_s is None for core in facts.profile.cores) or facts.others_s(outside) > _MOSTLY_IDLE * whole_s:
        return None
    message = (
        f"The work filled the {words.count(len(facts.allowed), 'CPU')} that it was started on, and the machine's "
        f"other {len(outside)} were mostly idle. The mask, {format_cpus(facts.allowed)}, was set from outside."
    )
    fix = Fix("If those CPUs are yours to use, ask for them where the mask is set: `taskset`, Slurm or the container.")
    evidence = {"cpus": sorted(facts.allowed), "idle_cpus": sorted(outside), "set_by": "outside"}
    return Finding("affinity-narrowed", None, "note", message, evidence, whole_s - facts.others_s(outside), fix)


def _crowded(facts: Facts, confined: list[Thread]) -> Finding | None:
    """More threads than their masks have CPUs."""
    if facts.knows_queueing:
        queueing = [thread for thread in confined if wait_of([thread]) > _QUEUEING * (thread.cpu_s or 0.0)]
    else:
        queueing = [thread for thread in confined if facts.active_s([thread]) * _FULL > (thread.cpu_s or 0.0)]
    cpus = _cpus_of(queueing)
    inside = [thread for thread in confined if cpus.issuperset(thread.affinity or ())]
    running = facts.most_at_once(inside)
    if running <= len(cpus):
        return None
    if facts.knows_queueing:
        queued_s = wait_of(inside)
    else:
        queued_s = cpu_of(inside) if facts.own_s(cpus) > _SATURATED * len(cpus) * facts.active_s(inside) else 0.0
    cost_s = min(queued_s - facts.others_s(cpus), facts.idle_s(facts.allowed - cpus))
    if cost_s < max(_CROWDED_LOSS * cpu_of(inside), _LOSS_OF_ALL * facts.cpu_s, _LEAST_S):
        return None
    return _finding(facts, inside, running, cpus, cost_s, "problem")


def _shrunk(facts: Facts, confined: list[Thread]) -> Finding | None:
    """A pool that fits its narrow mask, and fills it."""
    cpus = _cpus_of(confined)
    cores = {place.cpu: place.cpu if place.core is None else -1 - place.core for place in facts.machine.cpus}
    used = {cores.get(cpu) for cpu in cpus}
    spare = {cpu for cpu in facts.machine.allowed_physical if cores[cpu] not in used}  # a core's idle half is no loss
    active_s = facts.active_s(confined)
    if active_s < _LEAST_S or cpu_of(confined) < max(_NEARLY_ALL * facts.cpu_s, _FULL * len(cpus) * active_s):
        return None
    pools = [team.pool for team in facts.working_teams] or [starved_pool(facts, thread) for thread in confined]
    sized = [pool for pool in pools if pool]
    cost_s = facts.idle_s(spare) * active_s / facts.wall_s
    if not sized or cost_s < max(_SHRUNK_LOSS * cpu_of(confined), _LEAST_S):
        return None
    # Where the user chose the pool's size, a wider mask alone would not make it larger.
    chosen = all("=" in pool.sources.get("threads", "") or "set" in pool.sources.get("threads", "") for pool in sized)
    if chosen and all(pool.threads == 1 for pool in sized):
        return None
    return _finding(facts, confined, facts.most_at_once(confined), cpus, cost_s, "note" if chosen else "problem")


def _cpus_of(threads: Sequence[Thread]) -> set[int]:
    return {cpu for thread in threads for cpu in thread.affinity or ()}


def _finding(
    facts: Facts, threads: list[Thread], running: int, cpus: set[int], cost_s: float, severity: str
) -> Finding:
    least_s = _NAMED * cpu_of(threads) / running
    pids = sorted({thread.pid for thread in threads if cpu_of(facts.threads_of(thread.pid)) > least_s})
    cause, fix, set_by = _explain_masks_of(facts, pids, cpus)
    message = (
        f"{words.count(running, 'busy thread')} {'was' if running == 1 else 'were'} confined to "
        f"CPU {format_cpus(cpus)}, while {words.count(len(facts.allowed - cpus), 'other allowed CPU')} idled. "
        f"That is in {words.listed(map(facts.name_of, pids))}. {cause}"
    )
    evidence = {
        "cpus": sorted(cpus),
        "idle_cpus": sorted(facts.allowed - cpus),
        "threads": running,
        "runqueue_wait_s": wait_of(threads) if facts.knows_queueing else None,
        "set_by": set_by,
    }
    return Finding("affinity-narrowed", None, severity, message, evidence, cost_s, fix)


def _explain_masks_of(facts: Facts, pids: list[int], cpus: set[int]) -> tuple[str, Fix, str | None]:
    """As `explain_mask`, for processes that may have their masks from another."""
    lineage = [pid for pid in facts.processes if pid in pids or pid == facts.root]
    env = {name: value for pid in lineage for name, value in facts.processes[pid].env.items()}
    pools = max((facts.pools_of(pid) for pid in lineage), key=len, default=[])
    cause, fix, set_by = explain_mask(env, pools, facts.launch)
    if set_by == "GOMP_CPU_AFFINITY" and len(pids) > 1:
        cause += " Every process binds its threads from the start of that list, so they all take the same CPUs."
    elif parent := _pinned_parent(facts, pids, cpus):
        cause += f" Child processes inherit the mask from {facts.name_of(parent)}, which has it too."
    root = facts.processes.get(facts.root)
    root_is_free = all(facts.allowed <= set(thread.affinity or ()) for thread in facts.threads_of(facts.root))
    if root and root_is_free and set_by not in root.env:  # then no setting of the root's would reach the cause
        text = f"Launch them without `{set_by}`." if set_by else "Widen the mask where those processes are given it."
        fix = Fix(text)
    return cause, fix, set_by


def _pinned_parent(facts: Facts, pids: list[int], cpus: set[int]) -> int | None:
    for parent in filter(None, {facts.processes[pid].parent for pid in pids if pid in facts.processes}):
        masks = (thread.affinity for thread in facts.threads_of(parent) if thread.owner == "main")
        if any(mask and cpus.issuperset(mask) for mask in masks):
            return parent
    return None


def explain_mask(env: Mapping[str, str], pools: Sequence[Pool], launch: str) -> tuple[str, Fix, str | None]:
    """Who narrowed the mask, what to do, and the variable to blame."""
    widen = (
        "`os.sched_setaffinity(0, ...)` moves only the thread that calls it; `%threads --affinity all` moves them all."
    )
    names = [name for name in _BINDERS if env.get(name, "false").lower() not in ("false", "none", "disabled", "")]
    if not names:
        cause = "No binding variable is set, so a call or a launcher such as `taskset` narrowed the mask."
        text = (
            f"Remove that call, or widen the mask. {widen}"
            if launch == "the kernel"
            else "Widen the mask where it is set."
        )
        return cause, Fix(text, Settings(affinity="all")), None
    cause = (
        f"With {words.code(f'{names[0]}={env[names[0]]}')}, OpenMP pins the thread that loads it to its first place."
    )
    if len(openmp_runtimes(pools)) > 1:
        cause += " A second OpenMP runtime, loaded after that, saw only that place."
    text = f"Start {launch} without {words.listed(map(words.code, names))}."
    if launch == "the kernel":
        text += f" In a running kernel, {widen}"
    return cause, Fix(text, Settings(affinity="all")), names[0]
