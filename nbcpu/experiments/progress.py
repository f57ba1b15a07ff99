"""What a re-run or a search tells its caller while it works. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nbcpu.model.tuning import Tuning


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float | None = None
    left_s: float | None = None  # an estimate
    tuning: Tuning | None = None  # the rows so far, once a search has any
    notice: str | None = None  # comes once, before the first run: how often the code will run, and what is guarded
    warns: bool = False  # the notice says that files are at risk, so it must be shown even in quiet mode


OnProgress = Callable[[Progress], None]
