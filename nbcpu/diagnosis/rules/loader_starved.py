"""loader-starved: a consumer waits for its worker processes. Runs in any process."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import AT_WORK, Facts, cpu_of
from nbcpu.diagnosis.rule import Candidate, Rule, Topic
from nbcpu.model.findings import Fix
from nbcpu.model.threads import Thread
from nbcpu.runtimes.traits import is_loader_worker

_STARVED, _LEAST_S = 0.3, 0.25  # of the wall time, and in seconds; a well-fed loop waits only for its first batch
# With no stack to go by: the workers never rest, and the consumer mostly does, but wakes to take their results.
_NEVER_REST, _MOSTLY_RESTS, _FEWEST_WAKE_UPS = 0.8, 0.6, 10
_SPARE = 0.35  # of the physical cores: a process pool that leaves less idle is doing its job
_WAITING_TOO = 0.5  # a worker's load: with less, it is not the CPU that it lacks
_IDLE_CORES = 0.5  # room for another worker


def _in_profile(facts: Facts, found: Sequence[Candidate]) -> Iterator[Candidate | None]:
    for consumer in (thread for thread in facts.profile.threads if thread.owner == "main" or "loader" in thread.waits):
        processes = facts.profile.processes
        # A fork server, Python's default from 3.14 on, starts the workers in the consumer's place.
        servers = {each.pid for each in processes if each.parent == consumer.pid and each.worker and not each.forked}
        servers &= {each.parent for each in processes if each.forked}
        children = (each for each in processes if each.parent in (consumer.pid, *servers) and each.pid not in servers)
        pids = {child.pid for child in children if child.rank is None and (child.forked or child.worker)}
        workers = [thread for thread in facts.profile.threads if thread.pid in pids and thread.owner == "main"]
        if workers and (candidate := _starved(facts, consumer, workers)):
            yield candidate
            return


def _starved(facts: Facts, consumer: Thread, workers: list[Thread]) -> Candidate | None:
    loaders = [worker for worker in workers if is_loader_worker(worker.name)]
    running, active_s = max(facts.most_at_once(loaders or workers), 1), facts.active_s(loaders or workers)
    load = cpu_of(loaders or workers) / (running * active_s) if active_s else 0.0
    waited_s = consumer.waits.get("loader", 0.0)
    stack_would_show = bool(loaders and facts.profile.lines)
    if not waited_s and not stack_would_show and load > _NEVER_REST:
        waited_s = _inferred_wait_s(facts, consumer, workers, active_s)
    idle_cores, physical = facts.idle_s() / facts.wall_s, len(facts.machine.allowed_physical)
    is_loader = bool(loaders) or "loader" in consumer.waits
    has_room = min(idle_cores, physical - running) >= _SPARE * physical
    if waited_s < max(_STARVED * facts.wall_s, _LEAST_S) or not (is_loader or has_room):
        return None
    who = "The loop" if consumer.pid == facts.root else facts.name_of(consumer.pid).capitalize()
    what = words.count(running, "loader worker" if is_loader else "worker process")
    detail, fix = _explain(facts, is_loader, running, load, idle_cores)
    return Candidate(
        # A process pool is often smaller than the machine on purpose; only a lone worker is surely a bottleneck.
        problem=idle_cores >= _IDLE_CORES and (is_loader or running == 1),
        headline=f"{who} spent {words.percent(waited_s, facts.wall_s)} of the time waiting for its {what}.",
        detail=detail,
        evidence={"waited_s": waited_s, "workers": running, "worker_load": load, "idle_cores": idle_cores},
        cost_s=idle_cores * waited_s,
        fix=fix,
        explains=["gil-bound", "single-core"],
    )


def _inferred_wait_s(facts: Facts, consumer: Thread, workers: list[Thread], active_s: float) -> float:
    if (consumer.switches or 0) < _FEWEST_WAKE_UPS:
        return 0.0
    stretches = zip(facts.activity(consumer), *map(facts.activity, workers), strict=True)
    rested_s = sum(max(1 - own, 0.0) for own, *others in stretches if sum(others) > AT_WORK) * facts.stretch_s
    return rested_s if rested_s > _MOSTLY_RESTS * active_s else 0.0


def _explain(facts: Facts, is_loader: bool, running: int, load: float, idle_cores: float) -> tuple[str, Fix]:
    option = "`num_workers`" if is_loader else "the number of workers"
    tune = "; `%%cputune --param` finds the best count" if facts.in_kernel else ""
    if load < _WAITING_TOO:
        detail = f"The workers were on a CPU only {words.percent(load)} of the time:"
        detail += " they wait too, for storage, the network or their own start."
        text = f"Raise {option}, even past the number of cores{tune}."
        return detail, Fix(f"{text} If each epoch is short, set `persistent_workers=True`.")
    if idle_cores >= _IDLE_CORES:
        detail = f"{'It was' if running == 1 else 'They were'} {words.percent(load)} busy,"
        detail += f" while {words.amount(idle_cores)} cores stood idle."
        return detail, Fix(f"Raise {option} to about {running + math.floor(idle_cores + 0.5)}{tune}.")
    text = "More workers will not help. Make each item cheaper to load: decode once and cache it."
    return "They already fill the CPUs.", Fix(text)


RULE = Rule("loader-starved", "the loop waits for its workers", Topic.IDLENESS, _in_profile)
