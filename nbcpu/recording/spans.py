"""Place a thread's exact CPU time within a window, by where its samples fell."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter

from nbcpu.recording.perf import Hits
from nbcpu.recording.window import Span, Task, Usage

_SHORT_GAP = 3  # periods
_TRIFLE = 0.05  # a share so small that it is simply spread over the window
_UNBROKEN = 0.97  # of the window
_WAITS = re.compile(b"\1+")


def placed(task: Task, hits: Hits, waiting: list[bool], whole: Span) -> Usage:
    """`whole` is all that the thread did in the window."""
    if waiting and _is_unbroken(hits, whole):
        return Usage(task, _by_cpu(hits, whole), spin_edges=_spin_edges(hits, waiting, whole))
    return Usage(task, place_in_time(hits, waiting, whole))


def _is_unbroken(hits: Hits, whole: Span) -> bool:
    """Such threads leave the sampler no CPU, so they must be the cheapest to place."""
    if whole.busy < _UNBROKEN * (whole.end - whole.start) - hits.period_s / 2:
        return False
    times = [whole.start * 1e9, *hits.nanoseconds, whole.end * 1e9]
    return bool(max(map(operator.sub, times[1:], times)) < (_SHORT_GAP + 1.5) * hits.period_s * 1e9)


def _by_cpu(hits: Hits, whole: Span) -> list[Span]:
    spans, start, index, length_s = [], whole.start, 0, whole.end - whole.start
    for cpu, stay in itertools.groupby(hits.cpus):
        index += len(list(stay))
        end = sum(hits.nanoseconds[index - 1 : index + 1]) / 2e9 if index < len(hits.cpus) else whole.end
        if (end := min(end, whole.end)) > start:
            part = (end - start) / length_s
            spans.append(Span(start, end, cpu, whole.work * part, whole.spin * part, whole.system * part))
            start = end
    return spans


def _spin_edges(hits: Hits, waiting: list[bool], whole: Span) -> list[float]:
    """Stretches around the samples that waited, which hold just its spin and do not overlap."""
    if not whole.spin:
        return []
    left_s = (whole.end - whole.start) * whole.spin / whole.busy
    times, end, each_s = hits.nanoseconds, whole.start, left_s / sum(waiting)
    edges: list[float] = []
    for run in _WAITS.finditer(bytes(waiting)):
        first, after = run.span()
        length_s = each_s * (after - first)
        start = min(max((times[first] + times[after - 1]) / 2e9 - length_s / 2, end), whole.end - left_s)
        end, left_s = start + length_s, left_s - length_s
        edges += start, end
    return edges


def place_in_time(hits: Hits, waiting: list[bool], whole: Span) -> list[Span]:
    user_s = whole.work + whole.spin
    if not waiting or user_s <= 0:
        return [whole]
    # Time that no sample shows is best put beside the samples; but a thread that never slept ran in their gaps too.
    stretch = 1.0 if whole.busy > 0.9 * (whole.end - whole.start) else 1.1
    each_s = min(user_s / len(waiting), stretch * hits.period_s)
    spans, unseen = _join_like_samples(hits, waiting, each_s, whole), 1 - each_s * len(waiting) / user_s
    rest = whole._replace(work=whole.work * unseen, spin=whole.spin * unseen)
    return spans + _between(spans, rest, hits.period_s, whole.busy)


def _join_like_samples(hits: Hits, waiting: list[bool], each_s: float, whole: Span) -> list[Span]:
    """Each sample stands for one period, taken to lie evenly around it."""
    times, cpus, period_s = hits.nanoseconds, hits.cpus, hits.period_s
    gap_ns = 1.5e9 * period_s
    edges = [
        index
        for index in range(1, len(times))
        if waiting[index] != waiting[index - 1]
        or times[index] - times[index - 1] > gap_ns
        or cpus[index] != cpus[index - 1]
    ]
    spans, start, end = [], whole.start, whole.end
    for first, after in zip([0, *edges], [*edges, len(times)], strict=True):
        # Shifted, not cut, at the window's edges: a shorter span would read as more than one core.
        length = min((times[after - 1] - times[first]) / 1e9 + period_s, end - start)
        since = min(max(times[first] / 1e9 - period_s / 2, start), end - length)
        seconds = each_s * (after - first)
        spin = seconds * waiting[first]
        spans.append(Span(since, since + length, cpus[first], seconds - spin, spin, 0.0))
    return spans


def _between(spans: list[Span], rest: Span, period_s: float, busy_s: float) -> list[Span]:
    """Place the time that no sample shows, which is mostly the system's, where the samples leave room.

    Short gaps fill first, since a long one is more likely sleep.
    """
    if rest.busy < 1e-9:
        return []
    starts, ends = [rest.start, *(span.end for span in spans)], [*(span.start for span in spans), rest.end]
    gaps = [gap for gap in zip(starts, ends, [spans[0], *spans], strict=True) if gap[1] - gap[0] > period_s / 20]
    lengths = [end - start for start, end, _ in gaps]
    level_s = _level(lengths, rest.busy) if rest.busy > _TRIFLE * sum(lengths) else 0.0
    short_s = _SHORT_GAP * period_s
    if level_s > short_s and rest.busy - sum(min(length, short_s) for length in lengths) < _TRIFLE * busy_s:
        level_s = short_s  # by chance, a few more samples than were due fell in user time
    parts = [(start, end, near.cpu, min(end - start, level_s) / rest.busy) for start, end, near in gaps if level_s]
    if (left := 1 - sum(part for *_, part in parts)) > 1e-9:
        for cpu, count in Counter(span.cpu for span in spans).items():
            parts.append((rest.start, rest.end, cpu, left * count / len(spans)))
    return [
        Span(start, end, cpu, rest.work * part, rest.spin * part, rest.system * part) for start, end, cpu, part in parts
    ]


def _level(lengths: list[float], seconds: float) -> float:
    """The most that any gap takes, when all fill alike until they are full or the seconds run out."""
    for filled, length in enumerate(sorted(lengths)):
        if length * (len(lengths) - filled) >= seconds:
            return seconds / (len(lengths) - filled)
        seconds -= length
    return math.inf
