"""Why a thread is asleep, from the system call that it is in.

The causes in `Thread.waits`: `lock` (with no time limit), `timed-lock`, `barrier` (in an OpenMP runtime),
`sleep`, `child` and `io`, each counted while the thread slept for whole windows; and `loader`, the time
that the cell spent waiting for a DataLoader's batch.
"""

from __future__ import annotations

from nbcpu.runtimes.owners import owner_of
from nbcpu.system.linux import procfs
from nbcpu.system.linux.memory import AddressSpace
from nbcpu.system.linux.syscalls import ARCHITECTURE

_CALLS = {
    "x86_64": {202: "lock", 35: "sleep", 230: "sleep", 34: "sleep", 61: "child", 247: "child"},
    "aarch64": {98: "lock", 101: "sleep", 115: "sleep", 260: "child", 95: "child"},
}


def wait_cause(space: AddressSpace, tid: int) -> str | None:
    fields = (procfs.read(f"/proc/{space.pid}/task/{tid}/syscall") or b"").split()
    if len(fields) != 9 or ARCHITECTURE not in _CALLS:
        return None
    cause = _CALLS[ARCHITECTURE].get(int(fields[0]), "io")
    if cause != "lock":
        return cause
    code = space.code_at(int(fields[8], 16))
    if code and owner_of("", code.path) == "openmp":
        return "barrier"
    return "timed-lock" if int(fields[4], 16) else "lock"
