"""cpu-quota, busy-machine and oversubscription: threads want a CPU and do not get one."""

from __future__ import annotations

import math

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, Team, cpu_of, wait_of
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.settings import Settings

_THROTTLED = 0.1  # of the wall time; a pool that just fits its quota is throttled for about 1%
_NEIGHBOURS = 0.25  # lost to others, over our own CPU time; background noise stays under a tenth
_CROWDED, _SNUG = 0.4, 0.2  # queueing over CPU time; three busy threads on two CPUs give 0.5
_LEAST_S = 0.1


def cpu_quota(facts: Facts) -> Finding | None:
    quota, summary = facts.machine.quota, facts.summary
    throttled_s, share = summary.throttled_s or 0.0, summary.throttled_share or 0.0
    if quota is None or share < 0.2 or throttled_s < max(_THROTTLED * facts.wall_s, _LEAST_S) or facts.cpu_s < _LEAST_S:
        return None
    fit, running = max(math.floor(quota), 1), facts.most_at_once(facts.busy)
    message = (
        f"A quota of {words.count(quota, 'CPU')} stopped the work in {words.percent(share)} of its periods. "
        f"{words.count(running, 'thread')} used {words.amount(facts.cpu_s / facts.wall_s)} cores, and stood "
        f"throttled for {words.seconds(throttled_s)} in all."
    )
    fix = Fix("Raise the container's CPU limit; the work cannot go faster within it.")
    if facts.cpu_s < 0.6 * quota * facts.wall_s and share > 0.5:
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
        lost_s = min(others_s, short_s) if others_s + facts.own_s(cpus) > 0.95 * whole_s else 0.0
    else:
        lost_s = min(others_s, wait_s - (facts.summary.throttled_s or 0.0))
    if lost_s < max(_NEIGHBOURS * facts.cpu_s, _LEAST_S, 0.1 * facts.wall_s):
        return None
    free = max(math.floor(len(cpus) - others_s / facts.wall_s), 1)
    queued = (
        ""
        if wait_s is None
        else f" Its threads queued for {words.seconds(wait_s)} and ran for {words.seconds(facts.cpu_s)}."
    )
    message = f"Other processes held {words.percent(others_s, whole_s)} of the CPUs that this work runs on.{queued}"
    text = "Find them with `top`, and run when they are done, or on other CPUs. Timings taken now say little."
    fix = Fix(text)
    if facts.working_teams and facts.most_at_once(facts.busy) > free:
        fix = Fix(f"{text} Meanwhile a smaller pool waits less for its slowest thread.", Settings(threads=free))
    evidence = {"other_s": others_s, "runqueue_wait_s": wait_s, "cpus": len(cpus)}
    return Finding("busy-machine", None, "problem", message, evidence, lost_s, fix)


def own_queueing(facts: Facts) -> float:
    """Time in the run queue that neither other processes nor the quota explain."""
    cpus, running = len(facts.allowed), facts.most_at_once(facts.busy)
    if running <= cpus:
        return 0.0
    wait_s, others_s = facts.summary.runqueue_wait_s, facts.others_s(facts.allowed)
    if wait_s is None:
        return facts.cpu_s if running >= 2 * cpus and facts.cpu_s > 0.85 * cpus * facts.wall_s else 0.0
    # What others took would have served that many of our threads, each of which queued meanwhile.
    return wait_s - (facts.summary.throttled_s or 0.0) - others_s * running / cpus


def oversized_team(facts: Facts) -> Team | None:
    """The one pool at work, if it alone has more threads than there are CPUs."""
    teams = facts.working_teams
    alone = len(teams) == 1 and cpu_of(facts.threads_of(teams[0].pid)) > 0.8 * facts.cpu_s
    return teams[0] if alone and facts.most_at_once(teams[0].workers) >= len(facts.allowed) else None


def oversubscription(facts: Facts) -> Finding | None:
    queued_s, cpus, running = own_queueing(facts), len(facts.allowed), facts.most_at_once(facts.busy)
    if queued_s < max(_SNUG * facts.cpu_s, 2 * _LEAST_S):
        return None
    measure = cpu_of if facts.summary.runqueue_wait_s is None else wait_of
    by_process = {pid: measure(facts.threads_of(pid)) for pid in {thread.pid for thread in facts.busy}}
    pids = sorted(pid for pid, seconds in by_process.items() if seconds >= 0.15 * max(by_process.values()))
    mains = [max(facts.threads_of(pid), key=lambda thread: thread.cpu_s or 0.0) for pid in pids]
    processes, teams = max(facts.most_at_once(mains), 1), facts.working_teams
    callers = facts.most_at_once(thread for thread in facts.busy if not thread.is_worker and thread.pid in pids)
    if len(pids) > 1:
        who = f"They belong to {words.listed(map(facts.name_of, pids))}"
        who += f", with {words.count(len(teams), 'pool')} among them" if teams else ""
    elif teams:
        sizes = (
            words.count(len(team.workers), f"{team.library} worker")
            + (f" of {words.package(team.pool.path)}" if team.pool else "")
            for team in teams
        )
        who = f"They are {words.listed([words.count(callers, 'Python thread'), *sizes])}"
    else:
        who = f"They are threads of {facts.name_of(pids[0])}"
    wait_s, spin_s = facts.summary.runqueue_wait_s, facts.summary.spin_s or 0.0
    message = f"{running} threads competed for {words.count(cpus, 'CPU')}. {who}."
    if wait_s is not None:
        message += f" They queued for {words.seconds(wait_s)} and ran for {words.seconds(facts.cpu_s)}"
        message += f", of which {words.seconds(spin_s)} was spin." if spin_s > 0.1 * facts.cpu_s else "."
    evidence = {
        "threads": running,
        "cpus": cpus,
        "processes": processes,
        "pools": len(teams),
        "runqueue_wait_s": wait_s,
    }
    severity = "problem" if queued_s >= _CROWDED * facts.cpu_s else "note"
    cost_s = min(queued_s, facts.cpu_s)
    return Finding(
        "oversubscription", None, severity, message, evidence, cost_s, _share_out(facts, max(processes, callers))
    )


def _share_out(facts: Facts, callers: int) -> Fix:
    cpus, teams = max(math.floor(facts.capacity), 1), facts.working_teams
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
