"""What several rules ask about pools: which did the work, which is too large, and how to size one.

Runs in any process.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, Team, cpu_of, share_in
from nbcpu.diagnosis.rule import Candidate
from nbcpu.model.findings import Fix
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Pool, Thread, ThreadReport
from nbcpu.runtimes.files import package_of
from nbcpu.runtimes.known import torch
from nbcpu.runtimes.known.openmp import OpenMp
from nbcpu.runtimes.registry import Kind, kind_named

_IN_POOL = 0.35  # of a thread's work; a short script spends the rest on its imports
_LARGE_OPERATIONS = 0.85  # below this, torch's time is mostly dispatch, which no thread can share
_ALONE = 0.8  # of the CPU time: with this much in one process, the others hardly compete


def openmp_runtimes(pools: Sequence[Pool]) -> list[Pool]:
    return [pool for pool in pools if kind_named(pool.library).is_openmp]


def controller_of(facts: Facts, pool: Pool) -> Kind:
    """The runtime through which a user sizes this pool. For the OpenMP runtime that torch works with, that is torch."""
    is_only_openmp = openmp_runtimes(facts.pools_of(pool.pid)) == [pool]
    ran_torch = any(torch.OPERATORS in thread.libraries for thread in facts.threads_of(pool.pid))
    came_with_torch = pool.owner == OpenMp.owner and package_of(pool.path) == torch.Torch.module_name
    return torch.Torch if came_with_torch or (is_only_openmp and ran_torch) else kind_named(pool.library)


def pool_at_work(facts: Facts, thread: Thread) -> Pool | None:
    """The pool whose library did the thread's work, in operations large enough to share."""
    for pool in facts.pools_of(thread.pid):
        share = share_in(thread, controller_of(facts, pool).works_in) if thread.libraries else 0.0
        if share >= _IN_POOL and share >= _LARGE_OPERATIONS * (share + share_in(thread, torch.DISPATCH)):
            return pool
    return None


def pool_of_one(facts: Facts, thread: Thread) -> Pool | None:
    """The pool in which this thread did its work, if that has no other thread."""
    pool, process = pool_at_work(facts, thread), facts.processes.get(thread.pid)
    if not thread.libraries and process and process.rank is not None:  # a rank computes, even where we cannot see it
        pool = next((pool for pool in facts.pools_of(thread.pid) if pool.owner == OpenMp.owner), None)
    return pool if pool and pool.threads == 1 else None


def oversized_team(facts: Facts) -> Team | None:
    """The one pool at work, if it alone has more threads than there are CPUs."""
    teams = facts.working_teams
    alone = len(teams) == 1 and cpu_of(facts.threads_of(teams[0].pid)) > _ALONE * facts.cpu_s
    return teams[0] if alone and facts.most_at_once(teams[0].workers) >= len(facts.allowed) else None


def size_variable(kinds: Collection[Kind]) -> str:
    """The variable that they share, or else OpenMP's, which most pools read."""
    names = {name for kind in kinds for name in (OpenMp if kind.uses_openmp else kind).size_variables[:1]}
    return names.pop() if len(names) == 1 else OpenMp.size_variables[0]


def ways_to_size(facts: Facts, teams: Sequence[Team], threads: int) -> list[str]:
    """The variable, and then any calls, that give these teams so many threads."""
    kinds = dict.fromkeys(controller_of(facts, team.pool) if team.pool else team.kind for team in teams)
    calls = [f"`{kind.resize_code.format(threads)}`" for kind in kinds if kind.resize_code]
    return [f"`{size_variable(kinds)}={threads}`", *calls]


def larger_than(report: ThreadReport, cpus: int, limit: str, effect: str, fit: int) -> Candidate | None:
    """For `%threads`: the pools with more threads than `cpus`, which `limit` words, and what those will do."""
    large = [pool for pool in report.pools if (pool.threads or 0) > cpus and not kind_named(pool.library).dormant]
    if not (sizes := {pool.library: pool.threads for pool in large}):
        return None
    named = words.listed(f"{library} ({threads})" for library, threads in sizes.items())
    variable = size_variable([kind_named(library) for library in sizes])
    return Candidate(
        problem=True,
        headline=f"A pool is larger than {limit}.",
        detail=f"The threads of {named} will {effect}.",
        evidence={"pools": sizes, "cpus": fit},
        fix=Fix(f"Run `%threads {fit}`, or start with `{variable}={fit}`.", Settings(threads=fit)),
    )
