"""Sharing built windows among the lines that were sampled in them."""

import itertools

import pytest

from nbcpu.recording.builder.builder import replay
from nbcpu.recording.events import Cell, CellEnded, Frame, Sampled, Span, StackSample, ThreadSeen, Usage, Window
from tests.streams import started, two_sockets

START = [
    started(two_sockets(4), cell=Cell("<cell>", "first()\n  second()")),
    ThreadSeen(1, 1, 1000, "", "main"),
    ThreadSeen(2, 1, 1001, "", "openmp"),
]


def lines_of(edges, busy, samples):
    """Two threads run in the `busy` stretches. Returns each line's wall time, CPU time and samples."""
    stream = list(START)
    for start, end in itertools.pairwise(edges):
        stream += [Sampled(at, StackSample(line)) for at, line in samples if start < at <= end]
        cut = [(max(since, start), min(until, end)) for since, until in busy]
        spans = [Span(since, until, 0, until - since, 0.0, 0.0) for since, until in cut if since < until]
        stream.append(Window(start, end, [Usage(key, spans) for key in (1, 2)], {}))
    return [
        figure for line in replay([*stream, CellEnded()]).lines for figure in (line.wall_s, line.cpu_s, line.samples)
    ]


@pytest.mark.parametrize("edges", [[0, 2], [0, 0.6, 1.4, 2]])
def test_a_line_ends_half_way_between_two_samples_and_keeps_its_own_cpu_time(edges):
    found = lines_of(edges, [(0, 1.27)], [(0.5, 1), (1.0, 1), (1.3, 2), (1.9, 2)])
    assert found == pytest.approx([1.15, 2.54, 2, 0.85, 0, 2], abs=1e-6)


def test_windows_with_no_sample_go_to_the_line_that_held_the_gil_through_them():
    found = lines_of([0, 0.2, 1, 2, 2.2], [(0.2, 2)], [(0.1, 1), (0.19, 1), (2.1, 2)])
    assert found == pytest.approx([0.2, 0, 2, 2, 3.6, 1])


def test_the_last_line_gets_the_windows_after_its_sample():
    assert lines_of([0, 0.2, 1], [(0, 1)], [(0.1, 1)]) == pytest.approx([1, 2, 1])


def test_the_lines_of_a_loop_get_the_share_of_the_samples_that_met_them():
    busy = [(turn * 0.02, turn * 0.02 + 0.005) for turn in range(450)]
    samples = [(0.0025 + index * 0.045, 2 if index % 4 else 1) for index in range(200)]
    wall_s, cpu_s, *_ = lines_of([0, 9], busy, samples)
    assert (wall_s, cpu_s) == pytest.approx((2.25, 4.5), rel=0.02)


def test_spin_goes_to_the_line_that_it_fell_in():
    waiting = StackSample(2, Frame("/lib/queue.py", "get", 7), awaits_loader=True, without_gil=True)
    samples = [Sampled(0.025 + n * 0.05, waiting if n % 4 == 3 else StackSample(1)) for n in range(20)]
    turns = [n * 0.2 for n in range(5)]
    spans = [
        span for at in turns for span in (Span(at, at + 0.15, 0, 0.15, 0, 0), Span(at + 0.15, at + 0.2, 0, 0, 0.05, 0))
    ]
    record = replay([*START, *samples, Window(0.0, 1.0, [Usage(2, spans)], {})])
    figures = [figure for line in record.lines for figure in (line.cpu_s, line.spin_s, line.pool_work_s)]
    assert figures == pytest.approx([0.75, 0, 0.75, 0.25, 0.25, 0])
    described = [(line.source, line.frame, line.samples_without_gil) for line in record.lines]
    assert described == [("first()", None, 0), ("second()", "get (queue.py:7)", 5)]
    assert record.threads[0].waits == {"loader": pytest.approx(0.25)}
    assert record.timeline.line.dense(100)[10:25] == [1] * 5 + [2] * 5 + [1] * 5
