"""Sharing built windows among the lines that were seen in them."""

import itertools

import pytest

from nbcpu.recording.bins import Bins
from nbcpu.recording.lines import LineLedger
from nbcpu.recording.stack import Sighting
from nbcpu.recording.window import Span, Task, Usage, Window


def lines_of(edges, busy, looks):
    """Two threads run in the `busy` stretches. Returns each line's wall time, CPU time and samples."""
    ledger = LineLedger(Bins(0.01), 0.0)
    for start, end in itertools.pairwise(edges):
        for at, line in looks:
            if start < at <= end:
                ledger.see(at, Sighting(line, None, False))
        cut = [(max(since, start), min(until, end)) for since, until in busy]
        spans = [Span(since, until, 0, until - since, 0.0, 0.0) for since, until in cut if since < until]
        ledger.add(Window(start, end, [Usage(Task(1, tid, ""), spans) for tid in (1, 2)]), end == edges[-1])
    return [figure for line in ledger.lines() for figure in (line.wall_s, line.cpu_s, line.samples)]


@pytest.mark.parametrize("edges", [[0, 2], [0, 1.001, 2], [0, 0.6, 1.4, 2]])
@pytest.mark.parametrize("change", [1.02, 1.27])
def test_between_distant_looks_a_line_ends_where_its_load_does(edges, change):
    found = lines_of(edges, [(0, change)], [(0.5, 1), (1.0, 1), (1.3, 2), (1.9, 2)])
    assert found == pytest.approx([change, 2 * change, 2, 2 - change, 0, 2], abs=1e-6)


def test_with_no_step_in_the_load_it_ends_half_way():
    found = lines_of([0, 1.001, 2], [(0, 2)], [(0.5, 1), (1.0, 1), (1.4, 2)])
    assert found == pytest.approx([1.2, 2.4, 2, 0.8, 1.6, 1])


def test_windows_with_no_look_go_to_the_line_that_held_the_gil_through_them():
    found = lines_of([0, 0.2, 1, 2, 2.2], [], [(0.1, 1), (0.19, 1), (2.1, 2)])
    assert found == pytest.approx([0.2, 0, 2, 2, 0, 1])


def test_the_lines_of_a_loop_get_the_share_of_the_looks_that_met_them():
    busy = [(turn * 0.02, turn * 0.02 + 0.005) for turn in range(450)]
    looks = [(0.0025 + index * 0.045, 2 if index % 4 else 1) for index in range(200)]
    wall_s, cpu_s, *_ = lines_of([0, 9], busy, looks)
    assert (wall_s, cpu_s) == pytest.approx((2.25, 4.5), rel=0.02)


def test_spin_that_is_given_by_its_edges_goes_to_the_line_that_it_fell_in():
    ledger = LineLedger(Bins(0.01), 0.0)
    for index in range(20):
        ledger.see(0.025 + index * 0.05, Sighting(2 if index % 4 == 3 else 1, None, False))
    edges = [turn * 0.2 + at for turn in range(5) for at in (0.15, 0.2)]
    worker = Usage(Task(1, 2, "", "openmp"), [Span(0.0, 1.0, 0, 0.75, 0.25, 0.0)], spin_edges=edges)
    ledger.add(Window(0.0, 1.0, [worker]), last=True)
    figures = [figure for line in ledger.lines() for figure in (line.cpu_s, line.spin_s, line.pool_work_s)]
    assert figures == pytest.approx([0.75, 0, 0.75, 0.25, 0.25, 0])
