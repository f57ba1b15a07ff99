"""The table of top functions, and how every view names a function. Runs in any process."""

from __future__ import annotations

import heapq
from typing import NamedTuple

from nbcpu.model.call_graph import CallGraph, Times, short_path
from nbcpu.model.call_tree import CELL, Code
from nbcpu.model.profile import SHORTEST_RATE_S, Profile
from nbcpu.views.memo import remember_last
from nbcpu.views.tables import Table
from nbcpu.views.words import UNKNOWN, about, percent, seconds, share

_LEAST_SHARE = 0.005
_NEARLY_ALL = 0.9
_MOST_UNSPLIT = 0.1  # of a function's CPU time; with more, its spin is only a lower bound


class Calls(NamedTuple):
    graph: CallGraph
    places: list[list[int]]
    times: Times


@remember_last
def calls_of(profile: Profile) -> Calls:
    graph = CallGraph()
    places = graph.add(profile)
    return Calls(graph, places, graph.times(profile, places))


def function_name(code: Code) -> str:
    """Code outside any function goes by its file's name, and native code without a symbol by its library's."""
    if code.name == "<module>" and code.file:
        path = short_path(code.file)
        return CELL if path == CELL else f"<{path.rpartition('/')[2] if code.is_users else path}>"
    return f"{code.library} {code.name}" if code.library and code.name.startswith("(") else code.name


def function_place(code: Code) -> str:
    if not code.file:
        return code.library or ""
    path = short_path(code.file)
    line = code.line if code.name not in ("<module>", CELL) else None
    if path == CELL:
        return f"cell, line {line}" if line else "cell"
    parts = path.split("/")
    return "/".join(parts[-1:] if code.is_users else parts if parts[0] else parts[-3:]) + (f":{line}" if line else "")


def coverage(profile: Profile) -> str:
    """A sentence, if much of the CPU time is under no stack."""
    cpu_s = profile.summary.cpu_s or 0.0
    seen_s = sum(calls_of(profile).times.cpu_s)
    if seen_s >= _NEARLY_ALL * cpu_s - SHORTEST_RATE_S:
        return ""
    return f"Stacks were read for {percent(share(seen_s, cpu_s))} of the CPU time."


def functions_table(profile: Profile, most: int = 10) -> Table:
    """Over all threads, processes and hosts. A function of the user's also earns its row by what it calls."""
    graph, _, times = calls_of(profile)
    cpu, spin, unsplit, wall = graph.by_function(*times[:4])

    def weight(at: int) -> float:
        return max(cpu.blamed[at], wall.blamed[at] * graph.codes[at].is_users)

    top = heapq.nlargest(most, range(len(graph.codes)), key=weight)
    least_s = _LEAST_SHARE * sum(times.cpu_s)
    rows, order = [], []
    for at in sorted((at for at in top if weight(at) > least_s), key=lambda at: (-cpu.own[at], -cpu.total[at])):
        code, spin_s = graph.codes[at], spin.total[at]
        if unsplit.total[at] > _MOST_UNSPLIT * cpu.total[at]:
            spun = f">{seconds(spin_s)}" if spin_s else UNKNOWN
        else:
            spun = about(seconds(spin_s), bool(spin_s) and profile.summary.spin_method != "measured")
        place = [function_name(code), function_place(code), "yours" * code.is_users]
        rows.append([*place, seconds(cpu.own[at]), seconds(cpu.total[at]), spun, seconds(wall.total[at])])
        order.append([None, None, None, *(round(sums[at], 6) for sums in (cpu.own, cpu.total, spin.total, wall.total))])
    note = f"Sampled, so estimates, and summed over threads. Self leaves out callees. {coverage(profile)}".strip()
    columns = ["function", "in", "", "self CPU", "total CPU", "spin", "wall"]
    return Table("Functions", columns, "cwtnnnn", rows, note if rows else "", order=order)
