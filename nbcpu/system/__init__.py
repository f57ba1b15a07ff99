"""The operating system, behind one interface. Runs in any process.

`current_system()` gives the `System`, whose contract is in `interface.py` and `process.py`. `linux/` and
`portable/` implement it, and nothing outside this package imports them.
`affinity.py`, `describe.py` and `helpers.py` build on it.
"""

from __future__ import annotations

import functools
import os
import sys

from nbcpu.model.errors import BadValueError
from nbcpu.system.interface import System
from nbcpu.system.linux.system import LinuxSystem, ProcfsSystem
from nbcpu.system.portable.system import PortableSystem

__all__ = ["System", "current_system"]


def current_system(source: str | None = None) -> System:
    """The richest one that works here. `source`, or else `NBCPU_SOURCES`, asks for a poorer one."""
    source = source or os.environ.get("NBCPU_SOURCES", "").strip().lower() or "perf"
    if source not in ("perf", "procfs", "psutil"):
        raise BadValueError(f"NBCPU_SOURCES must be perf, procfs or psutil, not {source!r}")
    return _open(source)


@functools.cache
def _open(source: str) -> System:
    if sys.platform == "win32":
        from nbcpu.system.portable.windows import WindowsSystem

        return WindowsSystem()
    if sys.platform != "linux" or not hasattr(os, "sched_getaffinity"):
        return PortableSystem()
    return ProcfsSystem(source) if source != "psutil" and os.path.exists("/proc/self/stat") else LinuxSystem()
