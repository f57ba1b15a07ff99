"""Which line of the cell woke a spinning pool, and during which it burnt. Runs in any process."""

from __future__ import annotations

from collections.abc import Sequence

from nbcpu.model.profile import Line

# A line wakes the pool if the workers do real work during it: for this share of its time, and well beyond
# what the burning line shows, where it can only be chance.
_POOL_AT_WORK, _OVER_CHANCE = 0.25, 2
_FEWEST_SAMPLES = 5  # fewer may be chance too
# Where the burning line computes too, the waking one must be clearly more in native calls.
_MORE_NATIVE, _FEWEST_NATIVE_SAMPLES = 1.5, 2
_ASLEEP = 0.2  # cores of real work: a line with less only waits


def burning_line(lines: Sequence[Line]) -> Line | None:
    return max((line for line in lines if line.spin_s), key=lambda line: line.spin_s or 0.0, default=None)


def waking_line(lines: Sequence[Line], burnt: Line | None) -> Line | None:
    others = [line for line in lines if line is not burnt]
    return (_seen_waking(others, burnt) or _likely_waking(others, burnt)) if others else None


def _seen_waking(lines: list[Line], burnt: Line | None) -> Line | None:
    """The line during which the workers do most of their real work."""
    chance = (burnt.pool_work_s or 0.0) / burnt.wall_s if burnt and burnt.wall_s else 0.0
    best = max(lines, key=lambda line: (line.pool_work_s or 0.0) - chance * line.wall_s)
    is_clear = (best.pool_work_s or 0.0) > max(_POOL_AT_WORK, _OVER_CHANCE * chance) * best.wall_s
    return best if is_clear and best.samples >= _FEWEST_SAMPLES else None


def _likely_waking(lines: list[Line], burnt: Line | None) -> Line | None:
    """Jobs too brief to be caught come from a line that computes in native code while the pool is awake."""
    computing = [line for line in lines if not _sleeps(line)] or lines
    caller = max(computing, key=lambda line: (_native_share(line) * _awake_s(line), line.wall_s))
    if burnt is None or _sleeps(burnt):
        return caller
    is_clear = _native_share(caller) > _MORE_NATIVE * _native_share(burnt)
    return caller if is_clear and caller.samples_without_gil >= _FEWEST_NATIVE_SAMPLES else None


def _sleeps(line: Line) -> bool:
    return (line.cpu_s or 0.0) - (line.spin_s or 0.0) < _ASLEEP * line.wall_s


def _native_share(line: Line) -> float:
    return line.samples_without_gil / max(line.samples, 1)


def _awake_s(line: Line) -> float:
    return (line.spin_s or 0.0) + (line.pool_work_s or 0.0)
