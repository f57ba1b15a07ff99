"""What a re-run or a search tells its caller while it works."""

from __future__ import annotations

from dataclasses import dataclass

from nbcpu.model.tuning import Tuning


@dataclass(frozen=True)
class Progress:
    message: str
    fraction: float | None = None
    left_s: float | None = None  # an estimate
    tuning: Tuning | None = None  # the rows so far, once a search has any
