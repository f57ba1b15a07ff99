"""Why a re-run or a search could not be done."""

from __future__ import annotations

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
