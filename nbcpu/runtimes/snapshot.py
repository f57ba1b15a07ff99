"""This process's pools and live threads, at one moment."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import psutil

from nbcpu.model.threads import Thread, ThreadReport
from nbcpu.runtimes.owners import owner_of, starting_library, with_rpc_workers
from nbcpu.runtimes.survey import describe_pools
from nbcpu.runtimes.variables import thread_variables
from nbcpu.system.affinity import PER_THREAD, mask_of
from nbcpu.system.describe import describe_machine
from nbcpu.system.linux import procfs
from nbcpu.system.linux.memory import AddressSpace
from nbcpu.system.sources import has_procfs


def take_snapshot() -> ThreadReport:
    machine, pid = describe_machine(), os.getpid()
    python_names = {thread.native_id: thread.name for thread in threading.enumerate()}
    threads = []
    for tid, name, runtime, cpu, user_s, sys_s in _from_procfs(pid) if has_procfs() else _from_psutil():
        if python_names.get(tid, "").startswith("nbcpu"):
            continue
        owner = owner_of(name, runtime)
        if tid == threading.main_thread().native_id:
            owner, runtime = "main", None
        elif tid in python_names and owner == "unknown":
            owner = "python"
        threads.append(
            Thread(
                host=machine.host,
                pid=pid,
                tid=tid,
                name=python_names.get(tid, name),
                owner=owner,
                cpu_s=user_s + sys_s,
                user_s=user_s,
                sys_s=sys_s,
                affinity=mask_of(tid if PER_THREAD else pid),
                last_cpu=cpu,
                runtime=runtime,
            )
        )
    notices = () if has_procfs() else ("Only psutil is in use: the names and owners of native threads are unknown.",)
    return ThreadReport(
        describe_pools(), with_rpc_workers(threads), machine, thread_variables(os.environ), notices=notices
    )


Row = tuple[int, str, str | None, int | None, float, float]


def _from_procfs(pid: int) -> Iterator[Row]:
    space = AddressSpace(pid)
    space.refresh()
    for tid in sorted(procfs.numbered(f"/proc/{pid}/task")):
        if stat := procfs.parse_stat(procfs.read(f"/proc/{pid}/task/{tid}/stat")):
            times = stat.user_ticks * procfs.TICK_S, stat.sys_ticks * procfs.TICK_S
            yield tid, stat.name, starting_library(space, tid), stat.cpu, *times


def _from_psutil() -> Iterator[Row]:
    with contextlib.suppress(psutil.Error):
        threads, main = psutil.Process().threads(), threading.main_thread().native_id
        ids = [thread.id for thread in threads]
        if main and main not in ids:  # on macOS they are positions in a list, which the main thread leads
            ids[:1] = [main]
        for tid, thread in zip(ids, threads, strict=False):
            yield tid, "", None, None, thread.user_time, thread.system_time
