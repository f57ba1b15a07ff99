"""The sampled stacks of one host: which thread spent how long in which calls, and when. Runs in any process.

It is stored in columns, because a long run has some hundred thousand rows. `times()` gives them as records.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nbcpu.model.codec import Ints
from nbcpu.model.timeline import Floats

ROOT = -1
CELL = "<cell>"  # the file of all code in a notebook, and the name of a cell's top level
_CELL_FILE = re.compile(r"^<(ipython-input|cell)\b|[\\/](ipykernel_\d+[\\/]\d+|ipython-input-\d+[\w-]*)\.py$")


def is_cell_file(file: str) -> bool:
    return bool(_CELL_FILE.search(file))


@dataclass(frozen=True)
class Code:
    """A function: Python's, or a native one, which has a `library` and neither file nor line."""

    name: str  # qualified
    file: str | None = None
    line: int | None = None  # where it is defined
    library: str | None = None
    is_users: bool = False  # in the notebook or the user's own files, and not in Python's or an installed package
    path: str | None = None  # of a function in a `CELL`: the name under which `linecache` has that run's source


class Call(NamedTuple):
    code: Code
    line: int = 0  # the one that was running; 0 where unknown


Stack = tuple[Call, ...]  # the outermost call first; only the last can be native


class StackTime(NamedTuple):
    """What one thread spent under one stack in one slice of time. A pool's worker has the stack of its caller."""

    thread: int  # an index into the profile's threads
    stack: Stack
    slice: int = 0
    cpu_s: float = 0.0
    spin_s: float = 0.0  # part of cpu_s; it means nothing where the thread's own spin_s is unknown
    wall_s: float = 0.0  # 0 in a pool's worker, whose caller has it already
    samples: int = 0
    gc_s: float = 0.0  # part of cpu_s
    gil_wait_s: float = 0.0  # part of wall_s


def _ints() -> Ints:
    return Ints(array("i"))


def _floats() -> Floats:
    return array("f")


@dataclass(frozen=True)
class CallTree:
    """A node is a call under its parent, which comes before it. The other columns are the fields of `StackTime`."""

    slice_s: float
    codes: tuple[Code, ...] = ()
    node_parent: Ints = field(default_factory=_ints)
    node_code: Ints = field(default_factory=_ints)
    node_line: Ints = field(default_factory=_ints)
    thread: Ints = field(default_factory=_ints)
    node: Ints = field(default_factory=_ints)
    slice: Ints = field(default_factory=_ints)
    cpu_s: Floats = field(default_factory=_floats)
    spin_s: Floats = field(default_factory=_floats)
    wall_s: Floats = field(default_factory=_floats)
    samples: Ints = field(default_factory=_ints)
    gc_s: Floats = field(default_factory=_floats)
    gil_wait_s: Floats = field(default_factory=_floats)

    @property
    def amounts(self) -> tuple[Floats, Floats, Floats, Ints, Floats, Floats]:
        return self.cpu_s, self.spin_s, self.wall_s, self.samples, self.gc_s, self.gil_wait_s

    def stacks(self) -> list[Stack]:
        """By node."""
        stacks: list[Stack] = []
        for parent, code, line in zip(self.node_parent, self.node_code, self.node_line, strict=True):
            stacks.append((*(() if parent == ROOT else stacks[parent]), Call(self.codes[code], line)))
        return stacks

    def times(self) -> Iterator[StackTime]:
        stacks = self.stacks()
        for thread, node, *rest in zip(self.thread, self.node, self.slice, *self.amounts, strict=True):
            yield StackTime(thread, stacks[node], *rest)


def call_tree(times: Iterable[StackTime], slice_s: float) -> CallTree:
    """No stack may be empty."""
    tree = CallTree(slice_s)
    columns: tuple[array[Any], ...] = (tree.thread, tree.node, tree.slice, *tree.amounts)
    codes: dict[Code, int] = {}
    nodes: dict[tuple[int, Call], int] = {}
    for thread, stack, *rest in times:
        node = ROOT
        for call in stack:
            if (node, call) not in nodes:
                nodes[node, call] = len(nodes)
                tree.node_parent.append(node)
                tree.node_code.append(codes.setdefault(call.code, len(codes)))
                tree.node_line.append(call.line)
            node = nodes[node, call]
        for column, value in zip(columns, (thread, node, *rest), strict=True):
            column.append(value)
    return replace(tree, codes=tuple(codes))
