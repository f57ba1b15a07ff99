"""The clocks of a timed run. They are read only before and after it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import time

import psutil

from nbcpu.model.cpus import Cpus
from nbcpu.system.linux import procfs
from nbcpu.system.sources import has_procfs

COUNTS_ENDED_CHILDREN = importlib.util.find_spec("resource") is not None  # not on Windows
_QUIET_WINDOW_S = 0.012  # longer than a scheduler tick, by which a running thread's time may lag
_QUIET_PATIENCE_S = 0.3  # Intel's OpenMP, the slowest to give up, spins for 200 ms


def own_cpu_s() -> float:
    """Of this process, and of the children that it has waited for."""
    if not COUNTS_ENDED_CHILDREN:
        return time.process_time()
    import resource

    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def descendants_cpu_s() -> float:
    """Of those not waited for, such as loky's workers, which outlive a cell."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def machine_busy_s(cpus: Cpus) -> float | None:
    if has_procfs():
        ticks = procfs.parse_cpu_times(procfs.read("/proc/stat"))
        return procfs.TICK_S * sum(ticks[cpu][1] - ticks[cpu][0] for cpu in cpus if cpu in ticks) if ticks else None
    times = psutil.cpu_times(percpu=True)
    return sum(times[cpu].user + times[cpu].system for cpu in cpus if cpu < len(times)) if times else None


def wait_until_quiet() -> None:
    """Pools spin after they start and after a warm-up, and that must not be charged to the timed run."""
    deadline = time.monotonic() + _QUIET_PATIENCE_S
    while time.monotonic() < deadline and (not has_procfs() or len(os.listdir("/proc/self/task")) > 1):
        before = time.process_time()
        time.sleep(_QUIET_WINDOW_S)
        if time.process_time() - before < 0.1 * _QUIET_WINDOW_S and not _others_are_runnable():
            return


def synchronise_gpus() -> None:
    torch = sys.modules.get("torch")
    with contextlib.suppress(AttributeError, RuntimeError):  # an error on the GPU shows in the cell's next call
        if torch and torch.cuda.is_initialized():
            for index in range(torch.cuda.device_count()):
                if torch.cuda.memory_reserved(index):  # on the others it would create a context
                    torch.cuda.synchronize(index)


def _others_are_runnable() -> bool:
    """On a busy machine a spinning thread may get no time at all for a while."""
    others = procfs.numbered("/proc/self/task") - {os.getpid()}
    stats = (procfs.parse_stat(procfs.read(f"/proc/self/task/{tid}/stat")) for tid in others)
    return any(stat and stat.state == "R" for stat in stats)
