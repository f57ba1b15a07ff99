"""Labelled spans of time, kept by whichever recordings are running in this process."""

from __future__ import annotations

_MOST_MARKS = 10_000

listeners: list[Marks] = []


class Marks:
    def __init__(self) -> None:
        self.spans: list[tuple[str, float, float]] = []
        self._dropped = 0

    def add(self, label: str, start: float, end: float) -> None:
        if len(self.spans) < _MOST_MARKS:
            self.spans.append((label[:200], start, end))
        else:
            self._dropped += 1

    def notices(self) -> tuple[str, ...]:
        return (
            (f"Only the first {_MOST_MARKS} marks are kept; {self._dropped} more were not.",) if self._dropped else ()
        )
