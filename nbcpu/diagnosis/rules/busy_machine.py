"""busy-machine: other processes hold the CPUs that the work needs. Runs in any process."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts
from nbcpu.diagnosis.rule import SYMPTOMS_OF_CONTENTION, Candidate, Rule, Topic
from nbcpu.model.findings import Fix
from nbcpu.model.settings import Settings

_LOST_OF_CPU = 0.25  # of our own CPU time; background noise stays under a tenth
_LOST_OF_WALL = 0.1  # work that mostly sleeps has little CPU time to compare with
_LEAST_S = 0.1  # the machine's load is read no more finely
_FULL = 0.95  # where queueing is unknown, only CPUs this full show it
_NAMED = 0.2  # of the busiest neighbour's time: one with less is left out of the message
_SEEN = 0.1  # of the others' load: neighbours with less are bystanders, and the busy ones were not seen


def _in_profile(facts: Facts, found: Sequence[Candidate]) -> Iterator[Candidate]:
    cpus = facts.allowed & {cpu for thread in facts.busy for cpu in thread.affinity or facts.allowed}
    others_s, wait_s, whole_s = facts.others_s(cpus), facts.summary.runqueue_wait_s, len(cpus) * facts.wall_s
    if wait_s is None:  # the only evidence is then that the CPUs were full, and our active threads ran only in part
        short_s = sum(facts.active_s([thread]) - (thread.cpu_s or 0.0) for thread in facts.busy)
        lost_s = min(others_s, short_s) if others_s + facts.own_s(cpus) > _FULL * whole_s else 0.0
    else:
        lost_s = min(others_s, wait_s - (facts.summary.throttled_s or 0.0))
    if lost_s < max(_LOST_OF_CPU * facts.cpu_s, _LEAST_S, _LOST_OF_WALL * facts.wall_s):
        return
    free = max(math.floor(len(cpus) - others_s / facts.wall_s), 1)
    fix = Fix("Run when they are done, or on other CPUs. Timings taken now say little.")
    if any(team.size > free for team in facts.working_teams):
        fix = Fix(f"{fix.text} Meanwhile a smaller pool waits less for its slowest thread.", Settings(threads=free))
    neighbours = facts.profile.neighbours
    named = [each for each in neighbours if each.cpu_s >= _NAMED * neighbours[0].cpu_s]
    detail = "They could not be named: they were brief, or are hidden, as those outside a container are."
    if sum(each.cpu_s for each in named) >= _SEEN * others_s:
        names = words.listed(f"{words.code(each.name)} (pid {each.pid})" for each in named)
        detail = f"The busiest {'was' if len(named) == 1 else 'were'} {names}."
    else:
        named = []
    measured = f"They used {words.seconds(others_s)} on {words.count(len(cpus), 'CPU')}."
    if wait_s is not None:
        measured += f" This work queued for {words.seconds(wait_s)} and ran for {words.seconds(facts.cpu_s)}."
    others = [{"pid": each.pid, "name": each.name} for each in named]
    yield Candidate(
        problem=True,
        headline=f"Other processes held {words.percent(others_s, whole_s)} of the CPUs that this work runs on.",
        detail=detail,
        evidence={"other_s": others_s, "runqueue_wait_s": wait_s, "cpus": len(cpus), "others": others},
        measured=measured,
        place=facts.busiest_place,
        place_of="the delayed work was",
        cost_s=lost_s,
        fix=fix,
        explains=SYMPTOMS_OF_CONTENTION,
    )


RULE = Rule("busy-machine", "other processes hold the CPUs", Topic.CONTENTION, _in_profile)
