"""CPU lists, as Linux writes them and people type them: `0-3,8`. Runs in any process."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from nbcpu.model.errors import BadValueError

Cpus = tuple[int, ...]

_HIGHEST_CPU = 65_535  # far above Linux's NR_CPUS; keeps a typo from filling the memory
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?")


def parse_cpus(text: str) -> Cpus:
    """The sorted CPUs of `0-3,8`, `0 2 4` or `0-7:2`. An empty text is an empty list."""
    cpus: set[int] = set()
    joined = "-".join(side.strip() for side in text.split("-"))
    for part in joined.replace(",", " ").split():
        match = _RANGE.fullmatch(part)
        if not match:
            raise BadValueError(f"{text!r} is not a CPU list such as 0-3,8: cannot read {part!r}")
        first, last, stride = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first or last > _HIGHEST_CPU or stride == 0:
            raise BadValueError(f"{text!r} is not a CPU list such as 0-3,8: no CPUs are numbered {part}")
        cpus.update(range(first, last + 1, stride))
    return tuple(sorted(cpus))


def format_cpus(cpus: Iterable[int]) -> str:
    parts = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(cpus))), lambda pair: pair[1] - pair[0]):
        run = [cpu for _, cpu in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(parts)
