"""Run the diagnoses, and report each root cause once: a cause that is found silences its symptoms."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from nbcpu.diagnosis import standing, words
from nbcpu.diagnosis.affinity import affinity_narrowed, narrowed_from_outside
from nbcpu.diagnosis.contention import busy_machine, cpu_quota, oversized_team, oversubscription
from nbcpu.diagnosis.facts import SHORTEST_S, Facts
from nbcpu.diagnosis.gil import gil_bound
from nbcpu.diagnosis.loader import loader_starved
from nbcpu.diagnosis.pool_use import pool_at_work
from nbcpu.diagnosis.runtimes import duplicate_runtime, openmp_runtimes, settings_ignored
from nbcpu.diagnosis.single_core import GPU_BOUND, single_core
from nbcpu.diagnosis.spin import spin_wait
from nbcpu.diagnosis.stall import stalled
from nbcpu.diagnosis.system_time import high_sys
from nbcpu.model.findings import Finding
from nbcpu.model.profile import Profile
from nbcpu.model.threads import Pool, ThreadReport

_FAULT = "No diagnosis was made, because of a fault in nbcpu: {!r}. Please report it with the profile."
_GPU_IN_USE = 0.02  # of the wall time
_WAIT_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "OPENBLAS_THREAD_TIMEOUT")


def diagnose(profile: Profile) -> Profile:
    """Never raises: a fault becomes a notice."""
    try:
        return _diagnose(profile)
    except Exception as error:
        return dataclasses.replace(profile, notices=(*profile.notices, _FAULT.format(error)))


def diagnose_threads(report: ThreadReport) -> ThreadReport:
    """Never raises: a fault becomes a notice."""
    try:
        return _diagnose_threads(report)
    except Exception as error:
        return dataclasses.replace(report, notices=(*report.notices, _FAULT.format(error)))


def _diagnose(profile: Profile) -> Profile:
    if not profile.threads:
        return profile
    facts = Facts(profile)
    long_enough = facts.wall_s >= SHORTEST_S
    found = _contention(facts) if long_enough else []
    contended = any(finding.severity == "problem" and finding.cause in (None, "scheduling") for finding in found)
    found += spin_wait(facts, contended)
    if long_enough:
        found += _idleness(facts, found, contended)
    found = _blame_ignored_settings(facts, _blame_duplicate_runtimes(facts, found))
    return dataclasses.replace(profile, findings=_with_gpu_verdict(facts, _ranked(found)))


def _diagnose_threads(report: ThreadReport) -> ThreadReport:
    pinned = standing.pinned_main_thread(report)
    pin_is_the_fault = pinned and pinned.severity == "problem"
    too_large = standing.pool_over_quota(report) or (None if pin_is_the_fault else standing.pool_over_mask(report))
    ignored = settings_ignored(report.pools, report.pools, "the kernel")
    return dataclasses.replace(report, findings=_ranked([pinned, too_large, duplicate_runtime(report.pools), *ignored]))


def _contention(facts: Facts) -> list[Finding]:
    quota, neighbours, mask, system = cpu_quota(facts), busy_machine(facts), affinity_narrowed(facts), high_sys(facts)
    crowd = None if mask and mask.severity == "problem" else oversubscription(facts)
    if system and system.cause == "scheduling":
        if oversized_team(facts):
            crowd = None
        elif any(cause and cause.severity == "problem" for cause in (crowd, mask, quota, neighbours)):
            system = None
    return [finding for finding in (quota, neighbours, mask, crowd, system) if finding]


def _idleness(facts: Facts, found: list[Finding], contended: bool) -> list[Finding]:
    """Why cores stood idle, unless contention has already said."""
    if stall := stalled(facts):
        return [stall]
    if contended:
        return []
    waiting = loader_starved(facts) or gil_bound(facts)
    one_core = None if waiting else single_core(facts)
    explained = any(finding.severity == "problem" or finding.code == "spin-wait" for finding in found)
    if explained and one_core and one_core.severity == "note" and one_core.cause != "gpu":
        one_core = None
    return [finding for finding in (waiting, one_core, narrowed_from_outside(facts)) if finding]


def _blame_duplicate_runtimes(facts: Facts, found: list[Finding]) -> list[Finding]:
    pid = max(facts.processes, key=lambda pid: len(openmp_runtimes(facts.pools_of(pid))), default=0)
    pools, teams = facts.pools_of(pid), facts.working_teams
    both_ran = len(teams) > 1 and all(team.pid == pid and team.pool in openmp_runtimes(pools) for team in teams)
    crowd = next((f for f in found if f.code == "oversubscription" and f.severity == "problem" and both_ran), None)
    duplicate = duplicate_runtime(pools, crowd.cost_s if crowd else None)
    if crowd:
        found = [finding for finding in found if finding.code not in ("oversubscription", "spin-wait")]
    return [*found, duplicate] if duplicate else found


def _pools_used(facts: Facts) -> list[Pool]:
    at_work = [team.pool for team in facts.working_teams] + [pool_at_work(facts, thread) for thread in facts.busy]
    used = [pool for pool in at_work if pool]
    # torch works through the OpenMP runtime in its own folder.
    folders = tuple({f"{pool.path}/" for pool in used if pool.path})
    return used + [pool for pool in facts.profile.pools if (pool.path or "").startswith(folders)]


def _blame_ignored_settings(facts: Facts, found: list[Finding]) -> list[Finding]:
    for ignored in settings_ignored(facts.profile.pools, _pools_used(facts), facts.launch):
        waits = ignored.evidence["variable"] in _WAIT_VARIABLES
        symptoms = [
            finding
            for finding in found
            if ignored.severity == "problem"
            and (finding.code == "spin-wait" if waits else finding.cause == "pool-size")
            and finding.evidence["library"] in (ignored.evidence["library"], "torch")
        ]
        if symptoms:
            message = f"{ignored.message} {symptoms[0].headline}"
            ignored = dataclasses.replace(ignored, message=message, cost_s=symptoms[0].cost_s)
        found = [finding for finding in found if finding not in symptoms] + [ignored]
    return found


def _with_gpu_verdict(facts: Facts, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    share = facts.gpu_share
    if not share or share < _GPU_IN_USE or not findings or any(finding.cause == "gpu" for finding in findings):
        return findings
    limit = (
        "the GPU is the limit, so this costs CPU but little speed"
        if share >= GPU_BOUND
        else "the CPU side is the limit"
    )
    message = f"{findings[0].message} The GPU was busy {words.percent(share)} of the time: {limit}."
    return (dataclasses.replace(findings[0], message=message), *findings[1:])


def _ranked(findings: Iterable[Finding | None]) -> tuple[Finding, ...]:
    """Costliest first. With no cost to go by, a problem comes before a note."""
    return tuple(
        sorted(filter(None, findings), key=lambda finding: (-(finding.cost_s or 0.0), finding.severity != "problem"))
    )
