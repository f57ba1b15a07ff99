"""busy-polling: a Python thread keeps asking whether something has happened, and never waits. Runs in any process."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nbcpu.diagnosis import words
from nbcpu.diagnosis.calls import Doing, bare_name
from nbcpu.diagnosis.facts import Facts, cpu_of, wait_of
from nbcpu.diagnosis.loops import Loop, Step, read_excerpt
from nbcpu.diagnosis.rule import Candidate, Rule, Topic
from nbcpu.model.blame import Spent
from nbcpu.model.findings import Fix
from nbcpu.model.threads import Thread

_LEAST_S, _LEAST_OF_WALL = 0.4, 0.1
_LEAST_IF_SLEEPING = 0.4  # of those two: `sleep(0)` takes an eighth of a core, and a millisecond's a hundredth
# Shares of the loop's CPU time. One that only looks at variables resembles any other code, so it must do nothing else.
_ASKING, _IDLE, _IDLE_IF_ONLY_LOOKING = 0.3, 0.6, 0.98
_MOST_SUCCESS = 0.03  # with more in taking items, they keep coming
_FEWEST_MISSES = 0.01
_RESTLESS = 0.5  # of its time in the loop: with less on a CPU, its calls do block, and it is woken often
_ONLY_TASK = 0.8  # of the time in all coroutines: the event loop then turns for this one
_SCHEDULING = re.compile(r"\b(base_events|events|tasks|futures|locks|queues?|selectors|threading|nest_asyncio)\.py$")
_SUCCESS = ("notify", "_get", "_put", "recv_bytes", "_recv_bytes", "_recv")  # what a queue calls only with an item


@dataclass
class _Turns:
    """What threads spent in one loop."""

    threads: dict[int, Thread] = field(default_factory=dict)
    spent: dict[Step, list[Spent]] = field(default_factory=lambda: defaultdict(list))
    in_queue: bool = False  # in a queue's own code, where success shows

    def cpu_s(self, first: Step = Step.NOTHING, last: Step = Step.WORKS) -> float:
        return sum(each.cpu_s for step, spent in self.spent.items() if first <= step <= last for each in spent)


def _in_profile(facts: Facts, found: Sequence[Candidate]) -> Iterator[Candidate | None]:
    candidates = filter(None, (_candidate(facts, loop, turns) for loop, turns in _loops(facts).items()))
    yield max(candidates, key=lambda candidate: (candidate.problem, candidate.cost_s), default=None)


def _loops(facts: Facts) -> dict[Loop, _Turns]:
    calls, excerpts = facts.calls, facts.profile.excerpts
    found: dict[Loop, _Turns] = defaultdict(_Turns)
    helpers = {bare_name(code) for code in calls.tree.codes if code.is_users}
    steps: dict[tuple[str | None, int], Step] = {}
    loops: dict[tuple[str | None, int], Loop] = {}
    for excerpt in sorted(excerpts, key=lambda excerpt: -len(excerpt.lines)):  # an inner loop replaces its outer one
        by_line, loop = read_excerpt(excerpt, helpers)
        steps |= {(excerpt.file, line): step for line, step in by_line.items()}
        loops |= {(excerpt.file, line): loop for line in excerpt.lines if loop}
    for thread in (thread for thread in facts.busy if loops and not thread.is_worker):
        for spent in calls.of([thread], Doing.WORK, Doing.WAIT, Doing.TRANSFER):
            lines = list(map(calls.file_and_line, calls.users_calls(spent.node)))
            if (loop := next((loops[line] for line in lines if line in loops), None)) and loop.only_asks:
                codes = [code for code in calls.library_calls(spent.node) if code.file]
                below = set(map(bare_name, codes))
                step = steps.get(lines[0], Step.WORKS) if below.isdisjoint(_SUCCESS) else Step.TAKES
                if loop.awaits and not all(_SCHEDULING.search(code.file or "") for code in codes):
                    step = Step.WORKS  # of a library's task, which ran while the cell awaited
                found[loop].threads[id(thread)] = thread
                found[loop].spent[step].append(spent)
                found[loop].in_queue |= (
                    step is Step.TRIES and "get" in below and calls.doing[spent.node] is not Doing.WORK
                )
    return found


def _candidate(facts: Facts, loop: Loop, turns: _Turns) -> Candidate | None:
    threads, all_s, idle_s = list(turns.threads.values()), turns.cpu_s(), turns.cpu_s(last=Step.TRIES)
    if not idle_s or not _finds_nothing(loop, turns):
        return None
    turning_s = facts.calls.cpu_s(threads, Doing.EVENT_LOOP) if loop.awaits and _is_only_task(facts, turns) else 0.0
    idle_s += turning_s
    if idle_s < max(_LEAST_S, _LEAST_OF_WALL * facts.wall_s) * (
        _LEAST_IF_SLEEPING if Step.SLEEPS in turns.spent else 1
    ):
        return None
    idle = [each for step, spent in turns.spent.items() if step <= Step.TRIES for each in spent]
    # A loop on the clock alone often stands in for work, on purpose.
    awaits_others = turns.cpu_s(Step.FLAG, Step.TRIES) > 0
    who = words.listed(map(facts.name_of_thread, threads))
    others = facts.most_at_once(thread for thread in facts.busy if id(thread) not in turns.threads)
    crowding = ["oversubscription"] if others <= len(facts.allowed) else []
    return Candidate(
        problem=awaits_others,
        headline=f"A loop burnt {words.amount(idle_s)} of {words.amount(facts.cpu_s)} CPU seconds on waiting.",
        detail=f"In {who}, it {'asks' if awaits_others else 'reads the clock'} again and again, and never blocks.",
        evidence={"polling_s": idle_s, "threads": len(threads), "loop_line": loop.lines[0]},
        measured=f"{words.percent(turns.cpu_s(last=Step.TRIES), all_s)} of the time in the loop at line "
        f"{loop.lines[0]} was on lines that only ask.",
        place=facts.calls.place((each, each.cpu_s * idle_s / (idle_s - turning_s)) for each in idle),
        place_of="the polling was",
        cost_s=idle_s,
        fix=Fix(_fix(loop, turns) if awaits_others else "If it is meant to wait, call `time.sleep`."),
        explains=["high-sys", *crowding, Topic.IDLENESS, Topic.REMARK] if awaits_others else (),
    )


def _is_only_task(facts: Facts, turns: _Turns) -> bool:
    """The coroutines that only await this one do not count."""
    calls, others_s = facts.calls, 0.0
    own = {id(each) for spent in turns.spent.values() for each in spent}
    for spent in (each for each in calls.of(turns.threads.values(), Doing.WORK) if id(each) not in own):
        call = next(calls.users_calls(spent.node), None)
        if call is None or not calls.source(*calls.file_and_line(call)).startswith(("await ", "return await ")):
            others_s += spent.cpu_s
    return others_s <= (1 - _ONLY_TASK) * (turns.cpu_s() + others_s)


def _finds_nothing(loop: Loop, turns: _Turns) -> bool:
    all_s, idle_s, threads = turns.cpu_s(), turns.cpu_s(last=Step.TRIES), turns.threads.values()
    if turns.cpu_s(Step.MISSES, Step.TRIES) < _ASKING * all_s:
        return not loop.counts and idle_s >= _IDLE_IF_ONLY_LOOKING * all_s
    has_missed = turns.in_queue or turns.cpu_s(Step.MISSES, Step.SLEEPS) >= _FEWEST_MISSES * all_s
    if (Step.TRIES in turns.spent and not has_missed) or turns.cpu_s(Step.TAKES, Step.TAKES) > _MOST_SUCCESS * all_s:
        return False
    spent = [each for group in turns.spent.values() for each in group]
    runnable_s = all_s * (1 + wait_of(threads) / (cpu_of(threads) or 1.0)) + sum(each.gil_wait_s for each in spent)
    is_restless = Step.SLEEPS in turns.spent or runnable_s >= _RESTLESS * sum(each.wall_s for each in spent)
    return is_restless and idle_s >= _IDLE * all_s


def _fix(loop: Loop, turns: _Turns) -> str:
    if loop.awaits:
        return "Await the thing itself (`await queue.get()`, `await event.wait()`, the task), or sleep 0.01 s a turn."
    if Step.TRIES in turns.spent:
        return "Let the call block, with a time limit if the loop must stop: `get(timeout=0.1)`, `settimeout(0.1)`."
    return (
        "Use the call that blocks (`join()`, `result()`, `Event.wait()`, `get()`), give the poll a timeout of 0.1 s, "
        "or sleep 0.01 s a turn."
    )


RULE = Rule("busy-polling", "a thread polls without waiting", Topic.WASTE, _in_profile)
