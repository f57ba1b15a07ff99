"""Profiles of machines that we do not have, built by feeding the real ledger."""

import dataclasses
from dataclasses import dataclass

from nbcpu.model.machine import Cpu, Machine
from nbcpu.model.threads import Pool, Process
from nbcpu.recording.ledger import Ledger
from nbcpu.recording.window import Span, Task, Usage, Window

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


def windows(machine, threads, seconds, others=0.0, window_s=0.1):
    tasks = [
        Task(
            thread.pid,
            1000 + index,
            "python",
            thread.owner,
            thread.runtime if thread.owner == "openmp" else None,
            mask=thread.mask,
        )
        for index, thread in enumerate(threads)
    ]
    busy = {place.cpu: others * window_s for place in machine.cpus}
    for thread in threads:
        busy[thread.cpu] += (thread.work + thread.spin + thread.system) * window_s
    for index in range(round(seconds / window_s)):
        start, end = index * window_s, (index + 1) * window_s
        usages = [
            Usage(
                task,
                [
                    Span(
                        start, end, thread.cpu, thread.work * window_s, thread.spin * window_s, thread.system * window_s
                    )
                ],
                wait_s=thread.wait * window_s,
                page_faults=round(thread.faults * window_s),
                switches=round(thread.switches * window_s),
                work_by_library={thread.library: thread.work * window_s},
            )
            for task, thread in zip(tasks, threads, strict=True)
            if thread.work + thread.spin + thread.system
        ]
        yield Window(start, end, usages, [] if index else tasks, busy, samples=window_s / 0.01, gap_s=0.01)


def simulate(machine, threads, seconds=2.0, others=0.0, env=None, size_from="default", ranks=False, **summary):
    ledger = Ledger(machine, 1, 0.0, 0.01)
    for window in windows(machine, threads, seconds, others):
        ledger.add(window)
    record, pids = ledger.profile(seconds, 0.0), sorted({thread.pid for thread in threads})
    sizes = {pid: sum(thread.pid == pid for thread in threads) for pid in pids}
    return dataclasses.replace(
        record,
        summary=dataclasses.replace(record.summary, spin_method="measured", **summary),
        processes=tuple(Process("big", pid, None, f"job {pid}", pid if ranks else None, env=env or {}) for pid in pids),
        pools=tuple(
            Pool("big", pid, "libgomp", "openmp", GOMP, None, sizes[pid], "default", 10, "none", {"threads": size_from})
            for pid in pids
        ),
    )
