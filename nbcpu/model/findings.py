"""A diagnosis: what happened, the evidence, the cost and the fix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbcpu.model.settings import Settings

INTERNAL = {"internal": True}


@dataclass(frozen=True)
class Fix:
    text: str
    settings: Settings | None = None  # what "Try it" re-runs with


@dataclass(frozen=True)
class Finding:
    """The first sentence of `message` is its headline. In it and in the fix, `backticks` mark code."""

    code: str
    cause: str | None
    severity: str  # problem or note
    message: str
    evidence: dict[str, Any]
    cost_s: float | None  # CPU seconds wasted or left idle; None where nothing ran
    fix: Fix

    @property
    def headline(self) -> str:
        first, separator, _ = self.message.partition(". ")
        return first + separator.strip()
