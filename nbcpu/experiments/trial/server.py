"""Load the kernel's libraries once, and fork a new process for each trial.

Importing torch takes seconds and a fork milliseconds, which is what lets a search repeat its trials.
No parallel region has run here, so each fork starts its pools afresh. Where a fork is not safe,
this process runs one trial itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import sys
import time
import traceback
import warnings
from typing import IO, NoReturn

from nbcpu.experiments.copying.modules import import_all
from nbcpu.experiments.messages import Libraries, Order
from nbcpu.experiments.processes import linux
from nbcpu.experiments.processes.wire import Sender, receive
from nbcpu.experiments.trial.session import Session
from nbcpu.runtimes.owners import owner_of, starting_library
from nbcpu.runtimes.survey import describe_pools, runtime_paths
from nbcpu.runtimes.variables import start_environment
from nbcpu.system.affinity import allowed_cpus
from nbcpu.system.linux import procfs
from nbcpu.system.linux.memory import AddressSpace
from nbcpu.system.sources import has_procfs

_SURVIVE_A_FORK = ("jemalloc", "numexpr")  # they start threads at import, and start them again in a child


def main(*handles: int) -> None:
    linux.die_with_parent()
    linux.be_killed_first()
    allowed_cpus()  # both remember their first answer, which must come before any library's changes
    start_environment()
    orders, answers, notes = map(_descriptor, handles)
    with open(orders, "rb", buffering=0) as incoming, open(answers, "wb", buffering=0) as outgoing:
        _serve(incoming, Sender(outgoing), notes)


def _serve(incoming: IO[bytes], kernel: Sender, notes: int) -> None:
    forks = False
    while message := receive(incoming):
        kind, value = message
        if kind == "import":
            _load(value)
            forks = has_procfs() and _can_fork()
            kernel.send("ready", forks)
        elif kind == "trial":
            if not forks or (pid := _fork()) == 0:
                _run_trial(value, incoming, kernel, notes)
            kernel.send("ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _load(libraries: Libraries) -> None:
    if libraries.cwd:
        with contextlib.suppress(OSError):
            os.chdir(libraries.cwd)
    sys.path[:] = libraries.path or sys.path
    gc.disable()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the kernel has shown them
        import_all(libraries.modules)
    for path in libraries.runtimes:
        if path not in runtime_paths():  # loaded by a module of the user's, or by hand
            with contextlib.suppress(OSError):
                ctypes.CDLL(path)
    describe_pools()  # fills caches that every trial would otherwise fill again
    gc.freeze()  # or a trial's first collection would copy every page of the libraries
    gc.enable()
    sys.stdout.flush()


def _can_fork() -> bool:
    if (pid := _fork()) == 0:  # OpenBLAS ends its threads at a fork
        os._exit(0)
    os.waitpid(pid, 0)
    space = AddressSpace(os.getpid())
    space.refresh()
    for _ in range(10):  # a thread that has ended is listed for a moment longer
        others = procfs.numbered("/proc/self/task") - {os.getpid()}
        names = {tid: procfs.read_text(f"/proc/self/task/{tid}/comm") for tid in others}
        if all(owner_of(name, starting_library(space, tid)) in _SURVIVE_A_FORK for tid, name in names.items()):
            return True
        time.sleep(0.005)
    return False


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which _can_fork has looked at
        return os.fork()


def _run_trial(order: Order, incoming: IO[bytes], kernel: Sender, notes: int) -> NoReturn:
    status = 1
    try:
        linux.die_with_parent()
        signal.signal(signal.SIGINT, lambda *_: None)  # only the cell itself may be interrupted
        Session(order, incoming, kernel, notes).serve()
        status = 0
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(status)


def _descriptor(handle: int) -> int:
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.open_osfhandle(handle, 0)
    os.set_inheritable(handle, False)
    return handle
