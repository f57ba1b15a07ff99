"""Build the timeline in bounded memory: when it grows too long, neighbouring bins merge."""

from __future__ import annotations

import math
import operator
from array import array
from collections.abc import Callable, Hashable

from nbcpu.model.timeline import Floats, Series

_MOST_VALUES = 1_500_000  # 6 MB over all rows
_FEWEST_BINS, _MOST_BINS = 256, 8192
_AHEAD = 32  # rows grow by this many bins at a time

Merge = Callable[[float, float], float]


class Row:
    def __init__(self, merge: Merge) -> None:
        self.start = 0
        self.values: Floats = array("f")
        self.merge = merge

    def reach(self, first: int, last: int) -> None:
        if not self.values:
            self.start = first
        if first < self.start:
            self.values[:0] = array("f", bytes(4 * (self.start - first)))
            self.start = first
        if (missing := last + 1 - self.start - len(self.values)) > 0:
            self.values.frombytes(bytes(4 * missing))

    def halve(self) -> None:
        if self.values:
            self.reach(self.start // 2 * 2, (self.start + len(self.values) - 1) | 1)
            self.values = array("f", map(self.merge, self.values[::2], self.values[1::2]))
            self.start //= 2


class Bins:
    """Rows of values over time, from 0 on."""

    def __init__(self, step_s: float) -> None:
        self.step_s = step_s
        self._rows: dict[Hashable, Row] = {}

    def length(self, until: float) -> int:
        return max(1, math.ceil(until / self.step_s - 1e-9))

    def make_room(self, until: float) -> None:
        most = min(max(_MOST_VALUES // max(len(self._rows), 1), _FEWEST_BINS), _MOST_BINS)
        while self.length(until) > most:
            self.step_s *= 2
            for row in self._rows.values():
                row.halve()

    def add(self, key: Hashable, start: float, end: float, amount: float) -> None:
        """Spread an amount evenly from start to end."""
        if not amount:
            return
        row, first, last = self._locate(key, start, end, operator.add)
        values, index = row.values, first - row.start
        if first == last:
            values[index] += amount
            return
        rate = amount / (end - start)
        values[index] += rate * ((first + 1) * self.step_s - start)
        for inner in range(index + 1, index + last - first):
            values[inner] += rate * self.step_s
        values[index + last - first] += rate * (end - last * self.step_s)

    def put(self, key: Hashable, start: float, end: float, value: float, merge: Merge) -> None:
        """Merge a value into each bin from start to end."""
        row, first, last = self._locate(key, start, end, merge)
        for index in range(first - row.start, last + 1 - row.start):
            row.values[index] = merge(row.values[index], value)

    def drop(self, key: Hashable) -> None:
        self._rows.pop(key, None)

    def series(self, key: Hashable) -> Series:
        row = self._rows.get(key)
        if row is None:
            return Series()
        while row.values and not row.values[-1]:
            row.values.pop()
        return Series(row.start, row.values)

    def _locate(self, key: Hashable, start: float, end: float, merge: Merge) -> tuple[Row, int, int]:
        row = self._rows.get(key) or self._rows.setdefault(key, Row(merge))
        first = max(int(start / self.step_s + 1e-9), 0)
        last = max(first, math.ceil(end / self.step_s - 1e-9) - 1)
        if first < row.start or last >= row.start + len(row.values):
            row.reach(first, last + _AHEAD)
        return row, first, last
