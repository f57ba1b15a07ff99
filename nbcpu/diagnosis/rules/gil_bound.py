"""gil-bound: Python threads take turns. Runs in any process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, cpu_of, share_in, wait_of
from nbcpu.diagnosis.rule import Candidate, Rule, Topic
from nbcpu.model.findings import Fix
from nbcpu.model.threads import Thread

_LEAST_S, _LEAST_OF_WALL = 0.25, 0.3  # for which several threads were at work: less may be one handing over to the next
_ONE_CORE = (0.8, 1.25)  # cores used meanwhile: with fewer they mostly wait, and with more some run without the GIL
_ACTIVE = 0.02  # of a stretch: less is a wake-up, not work
_ASKS_PER_S = 100  # a thread that waits for the GIL wakes every 5 ms to ask for it
# Over the threads' CPU time. Past these the cause is another: one does it all, they lack a CPU, or a pool works.
_ONE_THREAD, _QUEUEING, _POOL = 0.85, 0.4, 0.5
_IDLE_CORES = 0.5  # with less, there was nowhere else to run
_IN_PYTHON = 0.5  # of their work: this much is quoted as evidence
_HARDLY_IN_PYTHON = 0.1  # with less, the lock that they share may be another


def _in_profile(facts: Facts, found: Sequence[Candidate]) -> Iterator[Candidate | None]:
    without_gil = {process.pid for process in facts.profile.processes if process.free_threaded}
    pids = dict.fromkeys(thread.pid for thread in facts.busy if thread.pid not in without_gil)
    yield next(filter(None, (_in_process(facts, pid) for pid in pids)), None)


def _in_process(facts: Facts, pid: int) -> Candidate | None:
    threads = [thread for thread in facts.busy if thread.pid == pid and not thread.is_worker]
    loads = _loads_while_together(facts, threads)
    shared_s = len(loads) * facts.stretch_s
    if shared_s < max(_LEAST_S, _LEAST_OF_WALL * facts.wall_s):
        return None
    cores = sum(loads) / len(loads)
    if not (_ONE_CORE[0] <= cores <= _ONE_CORE[1] and _take_turns(facts, threads, shared_s)):
        return None
    running = facts.most_at_once(threads)
    cost_s = min(facts.idle_s(), (running - 1) * shared_s)
    if cost_s < _IDLE_CORES * shared_s:
        return None
    in_python = _python_share(threads) if facts.profile.sources == "perf" else None
    detail = "Only the one that holds the interpreter's lock, the GIL, can run"
    if in_python is not None and in_python >= _IN_PYTHON:
        detail += f", and {words.percent(in_python)} of their work was in the interpreter"
    return Candidate(
        problem=facts.knows_queueing and (in_python is None or in_python >= _HARDLY_IN_PYTHON),
        headline=f"{running} Python threads took turns, and together used {words.amount(cores)} cores.",
        detail=f"{detail}.",
        evidence={"threads": running, "shared_s": shared_s, "python_share": in_python},
        cost_s=cost_s,
        fix=Fix("Use processes (`ProcessPoolExecutor`, joblib), or move the work into calls that release the GIL."),
        explains=["single-core"],
    )


def _loads_while_together(facts: Facts, threads: list[Thread]) -> list[float]:
    """The cores that they used, in each stretch in which more than one had begun and not yet finished."""
    activities = [facts.activity(thread) for thread in threads]
    spans = [_span(activity) for activity in activities]
    return [
        sum(shares)
        for index, shares in enumerate(zip(*activities, strict=True))
        if sum(index in span for span in spans) > 1
    ]


def _span(activity: list[float]) -> range:
    """The stretches from its first work to its last."""
    active = [index for index, share in enumerate(activity) if share > _ACTIVE]
    return range(active[0], active[-1] + 1) if active else range(0)


def _take_turns(facts: Facts, threads: list[Thread], shared_s: float) -> bool:
    cpu_s = cpu_of(threads)
    asks = sum(thread.switches or 0 for thread in threads) / shared_s
    return (
        (asks >= _ASKS_PER_S or not facts.knows_queueing)
        and max(thread.cpu_s or 0.0 for thread in threads) <= _ONE_THREAD * cpu_s
        and wait_of(threads) <= _QUEUEING * cpu_s
        and cpu_of(facts.threads_of(threads[0].pid)) - cpu_s <= _POOL * cpu_s
    )


def _python_share(threads: list[Thread]) -> float:
    return sum(share_in(thread, "python") * (thread.cpu_s or 0.0) for thread in threads) / cpu_of(threads)


RULE = Rule("gil-bound", "Python threads take turns", Topic.IDLENESS, _in_profile)
