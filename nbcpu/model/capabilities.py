"""How well a recording could see each thing. Runs in any process."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

Level = Literal["unknown", "estimated", "measured"]  # weakest first


@dataclass(frozen=True)
class Capabilities:
    """All are unknown in a file that was saved without them."""

    spin: Level = "unknown"  # telling spin from work
    cores: Level = "unknown"  # which CPU each thread ran on
    stacks: Level = "unknown"  # where in the Python code the time went
    symbols: Level = "unknown"  # the names of native functions
    children: Level = "unknown"  # child processes, and their threads


def weakest(each: Iterable[Capabilities]) -> Capabilities:
    columns = zip(*map(dataclasses.astuple, each), strict=True)
    return Capabilities(*(min(levels, key=get_args(Level).index) for levels in columns))
