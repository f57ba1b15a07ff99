"""Which of the operating system's interfaces may be used."""

from __future__ import annotations

import os
import sys

from nbcpu.model.errors import BadValueError

SOURCES = ("perf", "procfs", "psutil")


def best_source() -> str:
    """The richest source to try. `NBCPU_SOURCES` forces a poorer one, for tests and bug reports."""
    asked = os.environ.get("NBCPU_SOURCES", "").strip().lower() or "perf"
    if asked not in SOURCES:
        raise BadValueError(f"NBCPU_SOURCES must be perf, procfs or psutil, not {asked!r}")
    return asked if sys.platform == "linux" and os.path.exists("/proc/self/stat") else "psutil"


def has_procfs() -> bool:
    return best_source() != "psutil"
