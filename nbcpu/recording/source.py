"""Add the text of the user's busiest lines to a profile. Runs in the user's process, which alone has its cells."""

from __future__ import annotations

import dataclasses
import linecache
import os
from collections import defaultdict

from nbcpu.model.call_tree import ROOT, CallTree
from nbcpu.model.profile import Excerpt, Profile

_MOST_LINES = 60
_LONGEST_LOOP, _LONGEST_LINE = 30, 200  # in lines, and in characters


def with_source(profile: Profile) -> Profile:
    """A line in a short `while` loop comes with that loop, which shows whether it only polls."""
    if not profile.call_tree:
        return profile
    excerpts = (_excerpt(file, line) for file, line in _busiest_lines(profile.call_tree))
    return dataclasses.replace(profile, excerpts=tuple(dict.fromkeys(filter(None, excerpts))))


def _busiest_lines(tree: CallTree) -> list[tuple[str, int]]:
    below: dict[int, float] = defaultdict(float)
    for node, cpu_s, wall_s in zip(tree.node, tree.cpu_s, tree.wall_s, strict=True):
        below[node] += cpu_s + wall_s
    lines: dict[tuple[str, int], float] = defaultdict(float)
    for node in range(len(tree.node_parent) - 1, ROOT, -1):
        below[tree.node_parent[node]] += below[node]
        if (code := tree.codes[tree.node_code[node]]).is_users and code.file:
            lines[code.path or code.file, tree.node_line[node]] += below[node]
    return sorted(lines, key=lines.__getitem__, reverse=True)[:_MOST_LINES]


def _excerpt(file: str, line: int) -> Excerpt | None:
    # Another process's `<string>` or relative path would name other text here, and a pipe must not be opened.
    is_cell = file in linecache.cache and file not in ("<string>", "<stdin>")
    lines = linecache.getlines(file) if is_cell or (os.path.isabs(file) and os.path.isfile(file)) else []
    if not 1 <= line <= len(lines):
        return None
    first, end = _loop_around(lines, line - 1) or (line - 1, line)
    return Excerpt(file, first + 1, "\n".join(text.rstrip()[:_LONGEST_LINE] for text in lines[first:end]))


def _loop_around(lines: list[str], index: int) -> tuple[int, int] | None:
    """The first index of the innermost `while` statement, and that after its last."""
    nearby = range(max(index - _LONGEST_LOOP, 0), min(index + _LONGEST_LOOP + 1, len(lines)))
    depths = {at: len(lines[at]) - len(text) for at in nearby if (text := lines[at].lstrip()) and text[0] != "#"}
    depth = depths.get(index, 0) + 1
    for first in (at for at in reversed(depths) if at <= index):
        if depths[first] < depth and lines[first].lstrip().startswith(("while ", "while(")):
            end = next((at for at in depths if at > first and depths[at] <= depths[first]), nearby.stop)
            return (first, end) if index < end <= first + _LONGEST_LOOP else None
        depth = min(depth, depths[first])
    return None
