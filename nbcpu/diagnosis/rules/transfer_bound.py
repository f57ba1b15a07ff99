"""transfer-bound: passing tasks and results between processes costs more than the tasks. Runs in any process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbcpu.diagnosis import words
from nbcpu.diagnosis.calls import Doing, bare_name
from nbcpu.diagnosis.crews import Crew, crews_of, most_alive
from nbcpu.diagnosis.facts import Facts, cpu_of
from nbcpu.diagnosis.rule import Candidate, Rule, Topic
from nbcpu.model.findings import Fix
from nbcpu.model.threads import Thread

_LEAST_S, _LEAST_OF_WALL = 0.8, 0.4
# One parent serves all the workers. With many it is the limit though its share is small: it never rests, and they do.
_NEVER_RESTS, _WORKERS_LOAD = 0.7, 0.4
_SMALL_BYTES = 2000  # in a read or write: pickling so little costs less than the call
_SENDING = ("dumps", "send", "_send", "_feed", "put")


def _in_profile(facts: Facts, found: Sequence[Candidate]) -> Iterator[Candidate | None]:
    crews = (crew for crew in crews_of(facts) if crew.program is None)
    yield next(filter(None, (_in_crew(facts, crew) for crew in crews)), None)


def _in_crew(facts: Facts, crew: Crew) -> Candidate | None:
    calls, parent = facts.calls, facts.threads_of(crew.parent.pid)
    workers = [thread for member in crew.members for thread in facts.threads_of(member.pid)]
    parent_s, workers_s = calls.cpu_s(parent, Doing.TRANSFER), calls.cpu_s(workers, Doing.TRANSFER)
    transfer_s, size = parent_s + workers_s, most_alive(crew.members)
    tasks_s = _work_s(facts, workers)
    has_room = tasks_s < _WORKERS_LOAD * min(size, facts.capacity) * facts.wall_s and size >= facts.capacity / 2 > 2
    is_limit = transfer_s > tasks_s + _work_s(facts, parent) or (parent_s > _NEVER_RESTS * facts.wall_s and has_room)
    if transfer_s < max(_LEAST_S, _LEAST_OF_WALL * facts.wall_s) or not is_limit:
        return None
    moved, count = facts.summary.io_bytes, facts.summary.io_calls
    # Each side mostly sends or mostly receives, so arguments are the parent's sending and the workers' receiving.
    outward_s = _sending_s(facts, parent) + workers_s - _sending_s(facts, workers)
    cause = "arguments" if 2 * outward_s > transfer_s else "results"
    cause = "small-tasks" if moved and count and moved < _SMALL_BYTES * count else cause
    detail, text = _ADVICE[cause]
    if crew.loaders:
        text = "Use larger batches, return a few tensors and not many small objects, or set `num_workers=0`."
    if task := calls.working_in(workers, Doing.WORK, Doing.FETCH):
        detail += f" The tasks run {task.label}."
    measured = f"Transfer took {words.seconds(parent_s)} in the parent and {words.seconds(workers_s)} in its "
    measured += f"{words.count(size, 'worker')}." + (f" Reads and writes moved {moved / 1e6:,.0f} MB." if moved else "")
    return Candidate(
        problem=True,
        cause=cause,
        headline=f"Pickling and piping took {words.amount(transfer_s)} CPU seconds, "
        f"and the tasks themselves {words.amount(tasks_s)}.",
        detail=detail,
        evidence={"transfer_s": transfer_s, "parent_s": parent_s, "tasks_s": tasks_s, "io_bytes": moved},
        measured=measured,
        place=calls.staying_in([crew.parent]),
        place_of="the parent's time was",
        cost_s=transfer_s,
        fix=Fix(text),
        explains=["oversubscription", "high-sys", "gc-heavy", Topic.IDLENESS, Topic.REMARK],
    )


def _work_s(facts: Facts, threads: list[Thread]) -> float:
    """What was not sampled counts as work."""
    overhead_s = facts.calls.cpu_s(threads, Doing.TRANSFER, Doing.WAIT, Doing.START)
    return max(cpu_of(threads) - overhead_s - sum(thread.spin_s or 0.0 for thread in threads), 0.0)


def _sending_s(facts: Facts, threads: list[Thread]) -> float:
    return sum(
        each.cpu_s
        for each in facts.calls.of(threads, Doing.TRANSFER)
        if any(bare_name(code) in _SENDING for code in facts.calls.library_calls(each.node))
    )


_ADVICE = {
    "arguments": (
        "Most of it is the tasks' arguments, which are copied anew for each.",
        "Give the workers large data once: as a global before they fork, through `initializer=`, or in shared memory. "
        "Then send only an index or a path.",
    ),
    "results": (
        "Most of it is the results, which are copied back through a pipe.",
        "Return less: reduce in the worker, or write to a file or shared memory and return its name. "
        "One array is far cheaper to send than many small objects.",
    ),
    "small-tasks": (
        "The messages are many and small, and each has a fixed cost.",
        "Send many items at a time (`chunksize=`, joblib's `batch_size=`), or do the work in this process.",
    ),
}
RULE = Rule("transfer-bound", "moving data costs more than the tasks", Topic.WASTE, _in_profile)
