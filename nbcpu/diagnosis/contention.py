"""cpu-quota, busy-machine and oversubscription: threads want a CPU and do not get one."""

from __future__ import annotations

import math

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, Team, cpu_of, wait_of
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.settings import Settings

_THROTTLED = 0.1  # of the wall time; a pool that just fits its quota is throttled for about 1%
_THROTTLED_PERIODS = 0.2
_SHARED_QUOTA, _MOST_PERIODS = 0.6, 0.5  # throttled that often with so little of the quota: others have the rest
_NEIGHBOURS = 0.25  # lost to others, over our own CPU time; background noise stays under a tenth
_NEIGHBOURS_WALL = 0.1  # the same over the wall time, for work that mostly sleeps
_CROWDED, _SNUG = 0.4, 0.2  # queueing over CPU time; three busy threads on two CPUs give 0.5
_FULL, _FULL_OF_OURS = 0.95, 0.85  # where queueing is unknown, only CPUs this full show it
_ALONE = 0.8  # of the CPU time, in one process
_NAMED = 0.15  # of the worst process's queueing: one with less is left out of the message
_NOTABLE_SPIN = 0.1  # of the CPU time
_LEAST_S = 0.1


def cpu_quota(facts: Facts) -> Finding | None:
    quota, summary = facts.machine.quota, facts.summary
    throttled_s, share = summary.throttled_s or 0.0, summary.throttled_share or 0.0
    is_throttled = share >= _THROTTLED_PERIODS and throttled_s >= max(_THROTTLED * facts.wall_s, _LEAST_S)
    if quota is None or not is_throttled or facts.cpu_s < _LEAST_S:
        return None
    fit, running = max(math.floor(quota), 1), facts.most_at_once(facts.busy)
    message = (
        f"A quota of {words.count(quota, 'CPU')} stopped the work in {words.percent(share)} of its periods. "
        f"{words.count(running, 'thread')} used {words.amount(facts.cpu_s / facts.wall_s)} cores, and stood "
        f"throttled for {words.seconds(throttled_s)} in all."
    )
    fix = Fix("Raise the container's CPU limit; the work cannot go faster within it.")
    if facts.cpu_s < _SHARED_QUOTA * quota * facts.wall_s and share > _MOST_PERIODS:
        message += " Other processes in the same cgroup used the rest of the quota."
    elif running > fit:
        text = f"Pools count the host's CPUs, not the quota. Use {words.count(fit, 'thread')}, or raise the limit."
        fix = Fix(text, Settings(threads=fit))
    evidence = {
        "quota": quota,
        "source": facts.machine.quota_source,
        "throttled_s": throttled_s,
        "throttled_share": share,
    }
    return Finding("cpu-quota", None, "problem", message, evidence, throttled_s, fix)


def busy_machine(facts: Facts) -> Finding | None:
    cpus = facts.allowed & {cpu for thread in facts.busy for cpu in thread.affinity or facts.allowed}
    others_s, wait_s, whole_s = facts.others_s(cpus), facts.summary.runqueue_wait_s, len(cpus) * facts.wall_s
    if wait_s is None:  # then full CPUs, and our threads short of theirs, are all the evidence there is
        short_s = sum(facts.active_s([thread]) - (thread.cpu_s or 0.0) for thread in facts.busy)
        lost_s = min(others_s, short_s) if others_s + facts.own_s(cpus) > _FULL * whole_s else 0.0
    else:
        lost_s = min(others_s, wait_s - (facts.summary.throttled_s or 0.0))
    if lost_s < max(_NEIGHBOURS * facts.cpu_s, _LEAST_S, _NEIGHBOURS_WALL * facts.wall_s):
        return None
    free = max(math.floor(len(cpus) - others_s / facts.wall_s), 1)
    message = f"Other processes held {words.percent(others_s, whole_s)} of the CPUs that this work runs on."
    if wait_s is not None:
        message += f" Its threads queued for {words.seconds(wait_s)} and ran for {words.seconds(facts.cpu_s)}."
    text = "Find them with `top`, and run when they are done, or on other CPUs. Timings taken now say little."
    fix = Fix(text)
    if facts.working_teams and facts.most_at_once(facts.busy) > free:
        fix = Fix(f"{text} Meanwhile a smaller pool waits less for its slowest thread.", Settings(threads=free))
    evidence = {"other_s": others_s, "runqueue_wait_s": wait_s, "cpus": len(cpus)}
    return Finding("busy-machine", None, "problem", message, evidence, lost_s, fix)


def _own_queueing(facts: Facts) -> float:
    """Time in the run queue that neither other processes nor the quota explain."""
    cpus, running = len(facts.allowed), facts.most_at_once(facts.busy)
    if running <= cpus:
        return 0.0
    wait_s, others_s = facts.summary.runqueue_wait_s, facts.others_s(facts.allowed)
    if wait_s is None:
        return facts.cpu_s if running >= 2 * cpus and facts.cpu_s > _FULL_OF_OURS * cpus * facts.wall_s else 0.0
    # What others took would have served that many of our threads, each of which queued meanwhile.
    return wait_s - (facts.summary.throttled_s or 0.0) - others_s * running / cpus


def oversized_team(facts: Facts) -> Team | None:
    """The one pool at work, if it alone has more threads than there are CPUs."""
    teams = facts.working_teams
    alone = len(teams) == 1 and cpu_of(facts.threads_of(teams[0].pid)) > _ALONE * facts.cpu_s
    return teams[0] if alone and facts.most_at_once(teams[0].workers) >= len(facts.allowed) else None


def oversubscription(facts: Facts) -> Finding | None:
    queued_s, cpus, running = _own_queueing(facts), len(facts.allowed), facts.most_at_once(facts.busy)
    if queued_s < max(_SNUG * facts.cpu_s, 2 * _LEAST_S):
        return None
    measure = wait_of if facts.knows_queueing else cpu_of
    by_process = {pid: measure(facts.threads_of(pid)) for pid in {thread.pid for thread in facts.busy}}
    pids = sorted(pid for pid, seconds in by_process.items() if seconds >= _NAMED * max(by_process.values()))
    mains = [max(facts.threads_of(pid), key=lambda thread: thread.cpu_s or 0.0) for pid in pids]
    processes = max(facts.most_at_once(mains), 1)
    callers = facts.most_at_once(thread for thread in facts.busy if not thread.is_worker and thread.pid in pids)
    wait_s, spin_s = facts.summary.runqueue_wait_s, facts.summary.spin_s or 0.0
    message = f"{running} threads competed for {words.count(cpus, 'CPU')}. {_who_competed(facts, pids, callers)}."
    if wait_s is not None:
        message += f" They queued for {words.seconds(wait_s)} and ran for {words.seconds(facts.cpu_s)}"
        message += f", of which {words.seconds(spin_s)} was spin." if spin_s > _NOTABLE_SPIN * facts.cpu_s else "."
    evidence = {
        "threads": running,
        "cpus": cpus,
        "processes": processes,
        "pools": len(facts.working_teams),
        "runqueue_wait_s": wait_s,
    }
    severity = "problem" if queued_s >= _CROWDED * facts.cpu_s else "note"
    fix = _share_out(facts, max(processes, callers))
    return Finding("oversubscription", None, severity, message, evidence, min(queued_s, facts.cpu_s), fix)


def _who_competed(facts: Facts, pids: list[int], callers: int) -> str:
    teams = facts.working_teams
    if len(pids) > 1:
        pools = f", with {words.count(len(teams), 'pool')} among them" if teams else ""
        return f"They belong to {words.listed(map(facts.name_of, pids))}{pools}"
    if not teams:
        return f"They are threads of {facts.name_of(pids[0])}"
    sizes = (
        words.count(len(team.workers), f"{team.library} worker")
        + (f" of {words.package(team.pool.path)}" if team.pool else "")
        for team in teams
    )
    return f"They are {words.listed([words.count(callers, 'Python thread'), *sizes])}"


def _share_out(facts: Facts, callers: int) -> Fix:
    cpus, teams = facts.whole_cpus, facts.working_teams
    each = max(cpus // callers, 1)
    fewer = f"Run at most {cpus} at a time (`num_workers`, `n_jobs`, `max_workers`)."
    if not teams:
        return Fix(f"{fewer} More only take turns.")
    if callers == 1 and len(teams) > 1 and all(len(team.workers) < cpus for team in teams):
        text = f"Each pool spins on the CPUs that the next one needs. Start {facts.launch} with passive waiting: "
        return Fix(text + "`OMP_WAIT_POLICY=PASSIVE OPENBLAS_THREAD_TIMEOUT=4`.", Settings(wait="passive"))
    variable = "OPENBLAS_NUM_THREADS" if all(team.owner == "openblas" for team in teams) else "OMP_NUM_THREADS"
    text = f"Give each pool {words.count(each, 'thread')}: `{variable}={each}`, or `torch.set_num_threads({each})`."
    return Fix(f"{text} {fewer}" if callers > cpus else text, Settings(threads=each))
