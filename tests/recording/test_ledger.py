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
