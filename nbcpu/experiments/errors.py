"""Why a re-run or a search could not be done. Raised in the kernel; a trial sends its own there."""

from __future__ import annotations

import signal
from typing import Any

from nbcpu.experiments.words import printable
from nbcpu.model.errors import NbcpuError
from nbcpu.system.write_guard import Refusal


class RerunError(NbcpuError):
    """A run in a new process did not end well. `profile` holds what was recorded until then, if anything."""

    profile: Any = None


class UncopyableError(RerunError):
    """An input of the cell cannot be copied to another process; a run in place needs no copy."""


class TooLargeError(UncopyableError):
    """A copy of the cell's inputs would not fit in memory or on disk."""


class WriteRefusedError(RerunError):
    """The run was stopped before it changed a file that was already there."""

    @classmethod
    def about(cls, refusal: Refusal) -> WriteRefusedError:
        what = (
            f"{printable(refusal.path)}, which was already there" if refusal.path else "a file that it would not reveal"
        )
        way_on = "Use --allow-writes to let re-runs change existing files."
        return cls(f"Stopped before it could {refusal.change.value} {what}. {way_on}")


class UnguardedError(RerunError):
    """No run was started: the code would visibly get past the only guard that this system has."""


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
