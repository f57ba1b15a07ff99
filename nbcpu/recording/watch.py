"""Record another process, or a command that this one starts, sampling in the calling thread."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable

import psutil

from nbcpu.model.errors import NbcpuError
from nbcpu.model.profile import Profile
from nbcpu.recording.session import Session, open_source
from nbcpu.recording.window import clock
from nbcpu.runtimes.survey import settings_of
from nbcpu.system.describe import describe_machine
from nbcpu.system.sources import best_source

_STOP_CHECK_S = 0.05
_FROM_OUTSIDE = (
    "Seen from outside: Python lines are unknown, pool sizes are counted from threads, "
    "and wait policies come from each process's starting environment."
)


def watch(
    pid: int,
    *,
    kind: str,
    title: str,
    interval_s: float,
    should_stop: Callable[[], bool],
    launch: Callable[[], None] | None = None,
) -> Profile:
    """With `launch`, `pid` is this process, which is left out, and `launch` starts the workload."""
    if launch is None:
        check_watchable(pid)
    machine = describe_machine(pid)
    source = open_source(best_source(), pid, [os.getpid()], machine, interval_s)
    with contextlib.closing(Session(source, pid, machine, interval_s)) as session:
        if launch:
            launch()
        while source.alive() and not session.wait(functools.partial(_sleep_unless, should_stop)):
            session.advance()
        session.end_cell()
        profile = session.profile()
    root = profile.processes[0] if profile.processes else None
    busiest = max(profile.threads, key=lambda thread: thread.cpu_s or 0.0, default=None)
    pools = [pool for pool in profile.pools if busiest and pool.pid == busiest.pid]
    pools.sort(key=lambda pool: pool.owner != "openmp")
    cpus = {cpu for thread in profile.threads for cpu in thread.affinity or ()}
    return dataclasses.replace(
        profile,
        kind=kind,
        title=title,
        summary=dataclasses.replace(profile.summary, tail_s=None, tail_cpu_s=None),
        settings=settings_of(pools, tuple(cpus), root.env if root else {}),
        notices=(*profile.notices, _FROM_OUTSIDE),
    )


def _sleep_unless(should_stop: Callable[[], bool], seconds: float) -> bool | None:
    end = clock() + seconds
    while not should_stop():
        time.sleep(max(min(end - clock(), _STOP_CHECK_S), 0.0))
        if clock() >= end:
            return None
    return True


def check_watchable(pid: int) -> None:
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            raise NbcpuError(f"process {pid} has ended")
        process.environ()
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise NbcpuError(f"there is no process {pid}") from None
    except psutil.AccessDenied:
        raise NbcpuError(f"process {pid} is another user's; attach as that user, or as root") from None
    if pid == os.getpid() or not psutil.pid_exists(pid) or not process.cmdline():
        raise NbcpuError(
            f"{pid} is not a process that can be profiled: it is a thread, or the system's, or nbcpu itself"
        )
