import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcpu.recording.bins import Bins
from nbcpu.recording.ledger import MOST_FINISHED_THREADS, Ledger
from nbcpu.recording.window import Span, Task, Usage, Window
from tests.streams import team, two_sockets, windows


@given(st.lists(st.tuples(st.floats(0, 300), st.floats(0, 2), st.floats(0.001, 5)), min_size=1, max_size=20))
def test_bins_keep_the_total_however_often_they_merge(spans):
    bins = Bins(0.01)
    for start, length, amount in spans:
        bins.make_room(start + length)
        bins.add("row", start, start + length, amount)
    assert sum(bins.series("row").values) == pytest.approx(sum(amount for _, _, amount in spans), rel=1e-3)


def test_a_long_run_merges_its_bins_and_keeps_totals_and_peaks():
    machine = two_sockets(4)
    ledger = Ledger(machine, 1, 0.0, 0.01)
    for window in windows(machine, team(2, range(4), work=0.25), 600):
        if window.start == 0.1 * 70:
            window.usages[0].spans.append(Span(window.start, window.start + 0.01, 3, 0.01, 0.0, 0.0))
        ledger.add(window)
    record = ledger.profile(600, 0.0)
    timeline = record.timeline
    assert (timeline.step_s, timeline.length) == (0.08, 7500)
    assert record.summary.cpu_s == pytest.approx(300.01, rel=1e-9)
    assert sum(timeline.work.values) == pytest.approx(300.01, rel=1e-4)
    assert max(timeline.peak.values) == pytest.approx(1.5, rel=1e-3)


def test_finished_threads_beyond_the_limit_are_summed_and_the_busiest_kept():
    ledger = Ledger(two_sockets(4), 1, 0.0, 0.01)
    for index in range(5000):
        start, end, seconds = index / 100, (index + 1) / 100, 0.009 if index == 7 else 0.001
        task = Task(1, index, "brief", "python", started=start, ended=end)
        ledger.add(Window(start, end, [Usage(task, [Span(start, end, 0, seconds, 0.0, 0.0)])], [task]))
    record = ledger.profile(50, 0.0)
    assert len(record.threads) == MOST_FINISHED_THREADS + 1
    assert {7, None} <= {thread.tid for thread in record.threads}
    assert sum(thread.cpu_s for thread in record.threads) == pytest.approx(5.008)
    assert "summed in one row" in record.notices[0]


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 60), st.integers(1, 9)), min_size=1, max_size=12))
def test_overlapping_amounts_add_up_in_each_bin(spans):
    bins, expected = Bins(0.01), [0.0] * 260
    for first, count, each in spans:
        bins.add("row", first / 100, (first + count) / 100, each * count)
        expected[first : first + count] = [value + each for value in expected[first : first + count]]
    assert bins.series("row").dense(260) == pytest.approx(expected, abs=1e-3)


def test_a_peak_that_straddles_two_windows_is_kept():
    ledger, task = Ledger(two_sockets(4), 1, 0.0, 0.01), Task(1, 1, "")
    for window, (start, end) in (((0.0, 0.105), (0.1, 0.105)), ((0.105, 0.2), (0.105, 0.11))):
        ledger.add(Window(*window, [Usage(task, [Span(start, end, cpu, 0.005, 0.0, 0.0) for cpu in range(3)])]))
    assert ledger.profile(0.2, 0.0).timeline.peak.dense(20) == pytest.approx([0] * 10 + [3] + [0] * 9, abs=1e-4)


@pytest.mark.parametrize("start", [0.0, 200.0])
def test_spin_that_is_given_by_its_edges_is_drawn_as_its_spans_would_be(start):
    """Late in a run the bins have merged."""
    edges, timelines = [start + at for at in (0.013, 0.05, 0.2, 0.204, 0.206, 0.208, 0.9, 1.0)], []
    cut = [
        Span(since, until, 0, *((until - since) * part for part in ((0, 1, 0) if index % 2 else (0.75, 0, 0.25))))
        for index, (since, until) in enumerate(itertools.pairwise([start, *edges]))
    ]
    whole = Span(start, start + 1, 0, *Usage(Task(1, 1, ""), cut).amounts)
    for spans, spin_edges in ((cut, []), ([whole], edges)):
        ledger = Ledger(two_sockets(4), 1, 0.0, 0.01)
        ledger.add(Window(start, start + 1, [Usage(Task(1, tid, ""), spans, spin_edges=spin_edges) for tid in (1, 2)]))
        timeline = ledger.profile(start + 1, 0.0).timeline
        rows = timeline.work, timeline.spin, timeline.system, timeline.threads[0].busy, timeline.threads[1].spin
        timelines.append([value for row in (*rows, timeline.peak) for value in row.dense(timeline.length)])
    assert timelines[1] == pytest.approx(timelines[0], abs=1e-6)


def test_a_tail_that_only_waits_is_all_spin_however_its_system_time_falls():
    ledger, task = Ledger(two_sockets(4), 1, 0.0, 0.01), Task(1, 2, "", "openmp")
    for index, amounts in enumerate([(0.0, 0.01, 0.0), (0.0, 0.0, 0.01), (0.0, 0.002, 0.008)]):
        start, end = index / 100, (index + 1) / 100
        ledger.add(Window(start, end, [Usage(task, [Span(start, end, 0, *amounts)])]), tail=True)
    assert ledger.profile(0.0, 0.03).threads[0].tail_spin_s == pytest.approx(0.03)
