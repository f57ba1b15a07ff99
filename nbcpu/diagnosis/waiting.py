"""gil-bound, loader-starved and stalled: the work waits for another part of itself."""

from __future__ import annotations

import math
import re

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, cpu_of, wait_of
from nbcpu.diagnosis.single_core import share_in
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Thread

_LEAST_S = 0.25
_ONE_CORE = (0.8, 1.25)
_STARVED = 0.3  # of the wall time; a fed loop waits only for its first batch
_STALL_S = 0.7
# The kernel's own threads sleep for ever, whatever the cell waits for.
_NOTEBOOK_THREADS = re.compile(
    r"IOPub|Heartbeat|Control|Shell channel|subshell|IPythonHistory|Thread-\d+( \(_watch_pipe_fd\))?$"
)


def gil_bound(facts: Facts) -> Finding | None:
    for pid in dict.fromkeys(thread.pid for thread in facts.busy):
        threads = [thread for thread in facts.busy if thread.pid == pid and not thread.is_worker]
        # The stretches in which they shared one core between them: none had it all, and together no more.
        stretches = zip(*map(facts.activity, threads), strict=True)
        spans = [_span(facts.activity(thread)) for thread in threads]
        shared = [
            sum(shares)
            for index, shares in enumerate(stretches)
            if sum(first < index < last for first, last in spans) > 1
        ]
        shared_s, cpu_s = len(shared) * facts.stretch_s, cpu_of(threads)
        if (
            shared_s < max(_LEAST_S, 0.3 * facts.wall_s)
            or not _ONE_CORE[0] <= sum(shared) / len(shared) <= _ONE_CORE[1]
        ):
            continue
        in_python = sum(share_in(thread, "python$") * (thread.cpu_s or 0.0) for thread in threads) / cpu_s
        # A thread that waits for the GIL wakes every 5 ms to ask for it.
        asks = sum(thread.switches or 0 for thread in threads) / shared_s
        seen_in_python = facts.profile.sources == "perf" and in_python >= 0.5
        takes_turns = asks >= 100 or (facts.summary.runqueue_wait_s is None and len(threads) > 1)
        busiest = max(thread.cpu_s or 0.0 for thread in threads)
        pool_s = cpu_of(facts.threads_of(pid)) - cpu_s
        if not takes_turns or busiest > 0.85 * cpu_s or wait_of(threads) > 0.4 * cpu_s or pool_s > 0.5 * cpu_s:
            continue
        running = facts.most_at_once(threads)
        cost_s = min(facts.idle_s(), (running - 1) * shared_s)
        if cost_s < 0.5 * shared_s:
            continue
        message = (
            f"{running} Python threads took turns, and together used {words.amount(sum(shared) / len(shared))} cores. "
            "Only the one that holds the interpreter's lock, the GIL, can run"
        ) + (f", and {words.percent(in_python)} of their work was in the interpreter." if seen_in_python else ".")
        evidence = {
            "threads": running,
            "shared_s": shared_s,
            "python_share": in_python if facts.profile.sources == "perf" else None,
        }
        fix = Fix("Use processes (`ProcessPoolExecutor`, joblib), or move the work into calls that release the GIL.")
        doubtful = facts.summary.runqueue_wait_s is None or (facts.profile.sources == "perf" and in_python < 0.1)
        severity = "note" if doubtful else "problem"
        return Finding("gil-bound", None, severity, message, evidence, cost_s, fix)
    return None


def _span(activity: list[float]) -> tuple[int, int]:
    """The stretches just before its first work, and just after its last."""
    active = [index for index, share in enumerate(activity) if share > 0.02]
    return (active[0] - 1, active[-1] + 1) if active else (0, 0)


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
    if not waited_s and load > 0.8 and (consumer.switches or 0) >= 10 and not (loaders and facts.profile.lines):
        # With no stack to go by: the workers never rest, and the consumer mostly does.
        during = zip(facts.activity(consumer), *map(facts.activity, workers), strict=True)
        waited_s = sum(max(1 - own, 0.0) for own, *others in during if sum(others) > 0.2) * facts.stretch_s
        waited_s *= waited_s > 0.6 * active_s
    idle_cores = facts.idle_s() / facts.wall_s
    spare = min(idle_cores, len(facts.machine.allowed_physical) - running)
    is_loader = bool(loaders) or "loader" in consumer.waits
    if waited_s < max(_STARVED * facts.wall_s, _LEAST_S) or not (
        is_loader or spare >= 0.35 * len(facts.machine.allowed_physical)
    ):
        return None
    who = "The loop" if consumer.pid == facts.root else facts.name_of(consumer.pid).capitalize()
    what = words.count(running, "loader worker" if is_loader else "worker process")
    message = f"{who} spent {words.percent(waited_s, facts.wall_s)} of the time waiting for its {what}. "
    knob = "`num_workers`" if is_loader else "the number of workers"
    tune = "; `%%cputune --param` finds the best count" if facts.launch == "the kernel" else ""
    if load < 0.5:
        message += f"The workers were on a CPU only {words.percent(load)} of the time:"
        message += " they wait too, for storage, the network or their own start."
        text = (
            f"Raise {knob}, even past the number of cores{tune}. If each epoch is short, set `persistent_workers=True`."
        )
    elif idle_cores >= 0.5:
        message += f"{'It was' if running == 1 else 'They were'} {words.percent(load)} busy,"
        message += f" while {words.amount(idle_cores)} cores stood idle."
        text = f"Raise {knob} to about {running + max(math.floor(idle_cores + 0.5), 1)}{tune}."
    else:
        message += "They already fill the CPUs."
        text = "More workers will not help. Make each item cheaper to load: decode once and cache it."
    evidence = {"waited_s": waited_s, "workers": running, "worker_load": load, "idle_cores": idle_cores}
    # A process pool is often smaller than the machine on purpose; only a lone worker is surely a bottleneck.
    severity = "problem" if idle_cores >= 0.5 and (is_loader or running == 1) else "note"
    return Finding("loader-starved", None, severity, message, evidence, idle_cores * waited_s, Fix(text))


def stalled(facts: Facts) -> Finding | None:
    least_s = max(_STALL_S, 0.3 * facts.wall_s)
    for thread in facts.profile.threads:
        process = facts.processes.get(thread.pid)
        alone = not any(other.owner == "openmp" for other in facts.threads_of(thread.pid))
        if thread.waits.get("barrier", 0.0) >= _STALL_S and process and process.forked and alone:
            message = (
                f"A forked process hung in OpenMP for {words.seconds(thread.waits['barrier'])}. "
                f"Process {thread.pid} waits at a barrier for its parent's workers, which a fork does not copy."
            )
            text = 'Use `multiprocessing.get_context("spawn")`, or one thread before the fork or in the child.'
            evidence = {"pid": thread.pid, "waits": thread.waits, "forked": True}
            return Finding(
                "stalled", None, "problem", message, evidence, thread.waits["barrier"], Fix(text, Settings(threads=1))
            )
    mains = [thread for thread in facts.threads_of(facts.root or 0) if thread.owner == "main"]
    involved = [
        thread
        for thread in facts.profile.threads
        if thread.owner in ("main", "python") and thread not in mains and _took_part(facts, thread)
    ]
    stuck = [thread for thread in involved if thread.waits.get("lock", 0.0) >= least_s]
    will_wake = any(
        sum(thread.waits.values()) - thread.waits.get("lock", 0.0) >= 0.5 * least_s
        or sum(share > 0 for share in facts.activity(thread)) * facts.stretch_s > facts.wall_s - least_s
        for thread in involved
    )
    if not mains or will_wake or facts.wall_s - facts.active_s(facts.busy) < least_s:
        return None
    main = mains[0]
    # A wait that ended by itself was no deadlock; a timed one is a plain sleep unless others hang on each other.
    hung = main.waits.get("lock", 0.0) >= least_s and (facts.summary.outcome != "ok" or facts.profile.kind == "process")
    gave_up = (
        main.waits.get("timed-lock", 0.0) + main.waits.get("child", 0.0) >= least_s
        and len(stuck) > 1
        and all(t.started_s > 0 for t in stuck)
    )
    if not (hung or gave_up):
        return None
    stuck += [main] * hung
    waited_s = max(thread.waits["lock"] for thread in stuck)
    message = (
        f"Nothing ran for {words.seconds(waited_s)}, and nothing was due to wake. "
        f"{words.listed(thread.name for thread in stuck)} waited on locks with no time limit."
    )
    fix = Fix(
        "See who holds them: `faulthandler.dump_traceback_later(10)` before the code prints every thread's stack."
    )
    evidence = {"threads": [thread.tid for thread in stuck], "waited_s": waited_s, "forked": False}
    severity = "note" if facts.profile.kind == "process" else "problem"  # a server may simply have no work
    return Finding("stalled", None, severity, message, evidence, waited_s, fix)


def _took_part(facts: Facts, thread: Thread) -> bool:
    if thread.started_s > 0 or facts.profile.kind == "process":
        return True
    return bool(thread.cpu_s) and not _NOTEBOOK_THREADS.match(thread.name)
