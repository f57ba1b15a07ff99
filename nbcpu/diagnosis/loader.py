"""loader-starved: the consumer waits for its worker processes."""

from __future__ import annotations

import math
import re

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import AT_WORK, Facts, cpu_of
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.threads import Thread

_LEAST_S = 0.25
_STARVED = 0.3  # of the wall time; a fed loop waits only for its first batch
# With no stack to go by: the workers never rest, and the consumer mostly does, but wakes to take their results.
_NEVER_REST, _MOSTLY_RESTS, _FEWEST_WAKE_UPS = 0.8, 0.6, 10
_SPARE = 0.35  # of the physical cores: workers that are no loader's must leave this much idle
_WAITING_TOO = 0.5  # a worker's load
_IDLE_CORES = 0.5  # room for another worker


def loader_starved(facts: Facts) -> Finding | None:
    for consumer in (thread for thread in facts.profile.threads if thread.owner == "main" or "loader" in thread.waits):
        children = [
            process for process in facts.profile.processes if process.parent == consumer.pid and process.rank is None
        ]
        pids = {process.pid for process in children if process.forked or re.search("worker|loky", process.name)}
        workers = [thread for thread in facts.profile.threads if thread.pid in pids and thread.owner == "main"]
        if workers and (finding := _starved(facts, consumer, workers)):
            return finding
    return None


def _starved(facts: Facts, consumer: Thread, workers: list[Thread]) -> Finding | None:
    loaders = [worker for worker in workers if worker.name.startswith("pt_data_worker")]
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
    message = f"{who} spent {words.percent(waited_s, facts.wall_s)} of the time waiting for its {what}. {detail}"
    evidence = {"waited_s": waited_s, "workers": running, "worker_load": load, "idle_cores": idle_cores}
    # A process pool is often smaller than the machine on purpose; only a lone worker is surely a bottleneck.
    severity = "problem" if idle_cores >= _IDLE_CORES and (is_loader or running == 1) else "note"
    return Finding("loader-starved", None, severity, message, evidence, idle_cores * waited_s, fix)


def _inferred_wait_s(facts: Facts, consumer: Thread, workers: list[Thread], active_s: float) -> float:
    if (consumer.switches or 0) < _FEWEST_WAKE_UPS:
        return 0.0
    stretches = zip(facts.activity(consumer), *map(facts.activity, workers), strict=True)
    rested_s = sum(max(1 - own, 0.0) for own, *others in stretches if sum(others) > AT_WORK) * facts.stretch_s
    return rested_s if rested_s > _MOSTLY_RESTS * active_s else 0.0


def _explain(facts: Facts, is_loader: bool, running: int, load: float, idle_cores: float) -> tuple[str, Fix]:
    knob = "`num_workers`" if is_loader else "the number of workers"
    tune = "; `%%cputune --param` finds the best count" if facts.in_kernel else ""
    if load < _WAITING_TOO:
        detail = f"The workers were on a CPU only {words.percent(load)} of the time:"
        detail += " they wait too, for storage, the network or their own start."
        text = f"Raise {knob}, even past the number of cores{tune}."
        return detail, Fix(f"{text} If each epoch is short, set `persistent_workers=True`.")
    if idle_cores >= _IDLE_CORES:
        detail = f"{'It was' if running == 1 else 'They were'} {words.percent(load)} busy,"
        detail += f" while {words.amount(idle_cores)} cores stood idle."
        return detail, Fix(f"Raise {knob} to about {running + math.floor(idle_cores + 0.5)}{tune}.")
    text = "More workers will not help. Make each item cheaper to load: decode once and cache it."
    return "They already fill the CPUs.", Fix(text)
