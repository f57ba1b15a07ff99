"""Profiles of machines that we do not have, built by feeding the real builder."""

import dataclasses
from dataclasses import dataclass

from nbcpu.model.machine import Cpu, Machine
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Pool, Process
from nbcpu.recording.builder.builder import replay
from nbcpu.recording.events import Finished, Span, Started, Target, ThreadSeen, Usage, Window
from nbcpu.system.process import Visibility

GOMP = "/site-packages/torch/lib/libgomp.so.1"


def two_sockets(cpus, smt=1, allowed=None, quota=None):
    cores = cpus // smt
    places = [Cpu(cpu, cpu % cores * 2 // cores, cpu % cores, cpu % cores * 2 // cores) for cpu in range(cpus)]
    return Machine("big", tuple(places), tuple(allowed or range(cpus)), quota, None, 2, 2, cores)


@dataclass
class Steady:
    """A thread that does the same all the time. Amounts are shares of the wall time."""

    pid: int
    owner: str
    cpu: int
    mask: tuple
    work: float = 0.0
    spin: float = 0.0
    system: float = 0.0
    wait: float = 0.0
    switches: int = 10  # a second
    faults: int = 0  # a second
    library: str = "libtorch_cpu"
    runtime: str = GOMP


def team(size, cpus, pid=1, main=None, **shares):
    """A main thread and its OpenMP workers, dealt out over the CPUs."""
    cpus = tuple(cpus)
    workers = [Steady(pid, "openmp", cpus[index % len(cpus)], cpus, **shares) for index in range(1, size)]
    return [Steady(pid, "main", cpus[0], cpus, **(main or shares)), *workers]


PERF = Visibility(threads=True, run_queue=True, tick_s=0.0)


def started(machine, source="perf", sees=PERF, **target):
    """Of a cell that thread 1000 of process 1 runs, from time 0."""
    return Started(Target(1, machine, **{"tid": 1000} | target), 0.0, 0.0, source, sees)


def births(threads):
    return [
        ThreadSeen(key, t.pid, 999 + key, "python", t.owner, t.runtime if t.owner == "openmp" else None, mask=t.mask)
        for key, t in enumerate(threads, 1)
    ]


def windows(machine, threads, seconds, others=0.0, window_s=0.1):
    busy = {place.cpu: others * window_s for place in machine.cpus}
    for thread in threads:
        busy[thread.cpu] += (thread.work + thread.spin + thread.system) * window_s
    for index in range(round(seconds / window_s)):
        start, end = index * window_s, (index + 1) * window_s
        usages = [
            Usage(
                key,
                [Span(start, end, t.cpu, t.work * window_s, t.spin * window_s, t.system * window_s)],
                measured=True,
                wait_s=t.wait * window_s,
                page_faults=round(t.faults * window_s),
                switches=round(t.switches * window_s),
                work_by_library={t.library: t.work * window_s},
            )
            for key, t in enumerate(threads, 1)
            if t.work + t.spin + t.system
        ]
        yield Window(start, end, usages, busy, tuple(start + (n + 0.5) / 100 for n in range(round(window_s * 100))))


def simulate(machine, threads, seconds=2.0, others=0.0, env=None, size_from="default", ranks=False, **summary):
    stream = started(machine), *births(threads), *windows(machine, threads, seconds, others), Finished(wall_s=seconds)
    record, pids = replay(stream), sorted({thread.pid for thread in threads})
    sizes = {pid: sum(thread.pid == pid for thread in threads) for pid in pids}
    return dataclasses.replace(
        record,
        summary=dataclasses.replace(record.summary, **summary),
        settings=Settings(),
        processes=tuple(Process("big", pid, None, f"job {pid}", pid if ranks else None, env=env or {}) for pid in pids),
        pools=tuple(
            Pool("big", pid, "libgomp", "openmp", GOMP, None, sizes[pid], "default", 10, "none", {"threads": size_from})
            for pid in pids
        ),
    )
