"""A frame of the live view as the lines of a terminal. Runs in any process."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from nbcpu.views.live import CoreUse, Frame, clock_time
from nbcpu.views.tables import Table
from nbcpu.views.terminal import Terminal, level
from nbcpu.views.words import clean, percent

_MOST_LONG_BARS, _BAR = 8, 10  # with more CPUs, each gets one character
_MOST_CORE_LINES = 3
_SIDE_BY_SIDE = 110  # the least width for it


def frame_lines(frame: Frame, out: Terminal, height: int) -> list[str]:
    """At most `height` lines. The tables give up rows first."""
    figures = " · ".join(f"{figure.value} {figure.label}" for figure in frame.figures)
    title = clean(f"nbcpu {clock_time(frame.elapsed_s)} · {figures} ", out.width)
    lines = [out.paint(title, "bold") + out.paint("-" * (out.width - len(title)), "dim")]
    for finding in frame.findings:
        lines.append(out.paint(clean(f"So far: {finding.headline}", out.width), finding.severity))
    lines += _cores([core for cores in frame.cores.values() for core in cores], out)
    room = height - len(lines)
    if out.width >= _SIDE_BY_SIDE:
        left_width = out.width * 2 // 5
        left, right = _table(frame.threads, left_width, room), _table(frame.functions, out.width - left_width - 2, room)
        tables = [f"{a:{left_width}}  {b}".rstrip() for a, b in itertools.zip_longest(left, right, fillvalue="")]
        return [*lines, *(out.paint(line, "dim" if at == 0 else None) for at, line in enumerate(tables))][:height]
    for table, share in ((frame.threads, 2), (frame.functions, 1)):
        head, *rows = _table(table, out.width, (height - len(lines)) // share)
        lines += [out.paint(head, "dim"), *rows]
    return lines[:height]


def _cores(cores: Sequence[CoreUse], out: Terminal) -> list[str]:
    if len(cores) <= _MOST_LONG_BARS:
        bars = [f"cpu {cpu:<2}{out.bar(own, other, _BAR)} {percent(own):>4}" for cpu, own, other in cores]
        in_line = max(out.width // (_BAR + 14), 1)
        return ["   ".join(bars[at : at + in_line]) for at in range(0, len(bars), in_line)]
    in_line = out.width - 9
    in_one = -(-len(cores) // (in_line * _MOST_CORE_LINES))  # neighbours share a character where there are too many
    groups = [cores[at : at + in_one] for at in range(0, len(cores), in_one)]
    levels = "".join(level(sum(core.own for core in group) / len(group)) for group in groups)
    return [
        f"cpu {groups[at][0].cpu:<5}{out.paint(levels[at : at + in_line], 'own')}"
        for at in range(0, len(groups), in_line)
    ]


def _table(table: Table, width: int, height: int) -> list[str]:
    """Without colour. To save a line, the title stands over the first column."""
    if not table.rows:
        return [clean(f"{table.title}: {table.note}", width)]
    columns, rows = [table.title, *table.columns[1:]], table.rows[: max(height - 1, 1)]
    lines = Terminal(False, width + 2).table(dataclasses.replace(table, columns=columns, rows=rows))
    return [clean(line[2:], width) for line in lines[1:]]
