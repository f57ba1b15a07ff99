"""From perf's records to spans of time."""

import bisect
import itertools
import os
import struct
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcpu.recording import rings
from nbcpu.recording.counters import ThreadCounters
from nbcpu.recording.estimated import Probe
from nbcpu.recording.perf import Hits, parse_records
from nbcpu.recording.spans import place_in_time, placed
from nbcpu.recording.window import Span, Task, Usage, Window

SAMPLE = st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 2**63), st.integers(0, 4095))
LOST, THROTTLED = struct.pack("IHHQQ", 2, 0, 24, 9, 9), struct.pack("IHHQQQ", 5, 0, 32, 9, 9, 9)


@given(st.lists(SAMPLE | st.sampled_from([LOST, THROTTLED])))
def test_samples_are_told_from_other_records(records):
    samples = [record for record in records if isinstance(record, tuple)]
    data = b"".join(struct.pack("IHHQQI4x", 9, 2, 32, *record) if record in samples else record for record in records)
    assert list(zip(*parse_records(data), strict=True)) == samples


@given(
    st.dictionaries(st.integers(0, 99), st.tuples(st.integers(0, 3), st.booleans())),
    st.floats(0, 1),
    st.floats(0, 0.5),
)
def test_spans_keep_the_exact_amounts_and_stay_in_the_window(samples, user_s, system_s):
    slots = sorted(samples)
    waiting = [samples[slot][1] for slot in slots]
    share = sum(waiting) / max(len(waiting), 1)
    whole = Span(5.0, 6.0, 0, user_s * (1 - share), user_s * share, system_s)
    hits = Hits(slots, [5_003_000_000 + slot * 10_000_000 for slot in slots], [samples[s][0] for s in slots], 0.01)
    spans = place_in_time(hits, waiting, whole)
    assert [sum(span[part] for span in spans) for part in (3, 4, 5)] == pytest.approx(whole[3:], abs=1e-8)
    assert all(5 - 1e-9 <= span.start < span.end <= 6 + 1e-9 for span in spans)


@given(st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=100, max_size=100), st.floats(0, 0.2))
def test_a_thread_that_never_rests_keeps_its_amounts_and_spins_where_its_samples_waited(samples, system_s):
    cpus, waiting = map(list, zip(*samples, strict=True))
    user_s, share = 1 - system_s, sum(waiting) / 100
    whole = Span(5.0, 6.0, 0, user_s * (1 - share), user_s * share, system_s)
    times = [5.005 + slot / 100 for slot in range(100)]
    usage = placed(Task(1, 1, ""), Hits([], [round(at * 1e9) for at in times], cpus, 0.01), waiting, whole)
    edges = usage.spin_edges
    assert usage.amounts == pytest.approx(whole[3:])
    assert sum(span.busy for span in usage.spans if span.cpu) == pytest.approx(sum(cpus) / 100)
    assert all(later - earlier > -1e-9 for earlier, later in itertools.pairwise([5, *edges, 6]))
    assert sum(edges[1::2]) - sum(edges[::2]) == pytest.approx(whole.spin)
    assert not any(bisect.bisect(edges, at) % 2 for at, waits in zip(times, waiting, strict=True) if not waits)
    if not system_s:
        assert [bisect.bisect(edges, at) % 2 for at in times] == waiting


def test_one_pause_in_a_long_window_is_not_smoothed_over():
    slots = [slot for slot in range(200) if not 100 <= slot < 105]
    hits = Hits(slots, [5_000_000 + slot * 10_000_000 for slot in slots], [1] * 195, 0.01)
    usage = placed(Task(1, 1, ""), hits, [False] * 195, Span(0.0, 2.0, 1, 1.95, 0.0, 0.0))
    assert [span[:2] for span in usage.spans] == [pytest.approx((0, 1)), pytest.approx((1.05, 2))]


def test_system_time_goes_where_samples_are_missing():
    slots = [slot for slot in range(100) if slot not in (40, 41)]
    hits = Hits(slots, [5_000_000 + slot * 10_000_000 for slot in slots], [1] * 98, 0.01)
    spans = place_in_time(hits, [False] * 98, Span(0.0, 1.0, 1, 0.98, 0.0, 0.02))
    assert [span[:3] for span in spans if span.system > 1e-6] == [pytest.approx((0.40, 0.42, 1))]


@pytest.mark.parametrize(("system_s", "in_long_gap_s"), [(0.04, 0.01), (0.08, 0.03), (0.4, 0.37)])
def test_a_long_gap_is_taken_for_sleep_unless_the_system_time_needs_it(system_s, in_long_gap_s):
    slots = [slot for slot in range(150) if slot not in (20, 60, 90)]
    hits = Hits(slots, [5_000_000 + slot * 10_000_000 for slot in slots], [1] * 147, 0.01)
    spans = place_in_time(hits, [False] * 147, Span(0.0, 2.0, 1, 1.47, 0.0, system_s))
    assert sum(span.system for span in spans if span.start > 1.4) == pytest.approx(in_long_gap_s)


@pytest.mark.parametrize(
    ("threads", "cpus", "running", "spin", "period_ms"),
    [
        (2, 2, 1.0, 0.1, 9.73),
        (2, 2, 0.5, 0.1, 2),
        (2, 2, 1.0, 0.9, 2),
        (16, 16, 1.0, 0.5, 9.73),
        (16, 16, 1.0, 0.7, 2),
        (16, 16, 0.7, 0.1, 9.73),
        (12, 16, 0.7, 0.1, 2),
        (32, 32, 1.0, 0.1, 9.73),
        (64, 64, 1.0, 0.1, 19.46),
        (64, 128, 1.0, 0.1, 10),
        (256, 256, 1.0, 0.1, 40),
    ],
)
def test_only_steady_work_is_sampled_coarsely(threads, cpus, running, spin, period_ms, monkeypatch):
    periods = {}

    def ring(tid, period_s):
        periods[tid] = period_s
        return types.SimpleNamespace(period_s=period_s, close=lambda: None)

    monkeypatch.setattr(rings, "Ring", ring)
    monkeypatch.setattr(rings, "most_rings", lambda: 1024)
    sampled = rings.Rings(0, 0.01, cpus)
    team = [ThreadCounters(os.getpid(), 2**30 + index, 0.0, True) for index in range(threads)]
    for thread in team:
        sampled.attach(thread)
        thread.add_step(0.0, 1.0, running)
    window = Window(0.0, 1.0, [Usage(thread.task, thread.spans(spin * running)) for thread in team])
    sampled.set_periods(window)
    assert [periods[thread.tid] * 1000 for thread in team] == pytest.approx([period_ms] * threads)


@pytest.mark.parametrize(
    ("looks", "waits", "due", "share"),
    [(1, 1, 10, 0.1), (2, 1, 200, 0.05), (10, 10, 10, 1), (2, 2, 1.5, 1), (20, 10, 200, 0.5), (0, 0, 10, 0)],
)
def test_skipped_looks_at_a_worker_count_as_the_last_windows_did(looks, waits, due, share):
    probe = Probe(0, looks, waits, share=0.0, evidence=20)
    probe.close_window(due)
    assert probe.share == pytest.approx(share, abs=0.01)


def test_one_old_look_does_not_outweigh_new_ones():
    probe = Probe(0, looks=3, waits=3, share=0.0, evidence=1)
    probe.close_window(30)
    assert probe.share == 0.75
