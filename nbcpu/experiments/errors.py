"""Why a re-run or a search could not be done."""

from __future__ import annotations

import signal
from typing import Any

from nbcpu.model.errors import NbcpuError


class RerunError(NbcpuError):
    """A run in a new process did not end well. `profile` holds what was recorded until then, if anything."""

    profile: Any = None


class UncopyableError(RerunError):
    """An input of the cell cannot be copied to another process; a run in place needs no copy."""


class TooLargeError(UncopyableError):
    """A copy of the cell's inputs would not fit in memory or on disk."""


class WriteRefusedError(RerunError):
    """The run was stopped before it changed a file that was already there."""


class CellFailedError(RerunError):
    """The cell raised an exception."""


class CrashError(RerunError):
    """The process ended without an answer."""


class TooLongError(RerunError):
    """The run was ended because it passed its time limit."""


class CancelledError(RerunError):
    """Interrupt or Cancel ended the run."""


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = next((member.name for member in signal.Signals if member == -status), f"signal {-status}")
    return f"was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
