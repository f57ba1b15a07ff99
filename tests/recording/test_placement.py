"""From perf's records, and from polled counters, to spans of time."""

import itertools
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbcpu.recording.events import Span, Usage
from nbcpu.recording.probes.counters import Step
from nbcpu.recording.probes.placement import spans_from_samples, spans_from_steps
from nbcpu.recording.probes.spin_estimate import BarrierSamples
from nbcpu.system.linux.perf import parse_records
from nbcpu.system.process import AddressSamples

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
    sampled = AddressSamples(
        slots, [5_003_000_000 + slot * 10_000_000 for slot in slots], [samples[s][0] for s in slots], 0.01
    )
    spans = spans_from_samples(sampled, waiting, whole)
    assert [sum(span[part] for span in spans) for part in (3, 4, 5)] == pytest.approx(whole[3:], abs=1e-8)
    assert all(5 - 1e-9 <= span.start < span.end <= 6 + 1e-9 for span in spans)


@given(st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=100, max_size=100), st.floats(0, 0.2))
def test_a_thread_that_never_rests_keeps_its_amounts_and_spins_where_its_samples_waited(samples, system_s):
    cpus, waiting = map(list, zip(*samples, strict=True))
    user_s, share = 1 - system_s, sum(waiting) / 100
    whole = Span(5.0, 6.0, 0, user_s * (1 - share), user_s * share, system_s)
    times = [5.005 + slot / 100 for slot in range(100)]
    spans = spans_from_samples(AddressSamples([], [round(at * 1e9) for at in times], cpus, 0.01), waiting, whole)
    assert Usage(1, spans).amounts == pytest.approx(whole[3:])
    assert all(earlier.end == later.start for earlier, later in itertools.pairwise(spans))
    assert [span.busy for span in spans] == pytest.approx([span.end - span.start for span in spans])
    at_samples = [next(span for span in spans if span.start < at < span.end) for at in times]
    assert [(span.cpu, span.spin > 0) for span in at_samples] == samples


def test_one_pause_in_a_long_window_is_not_smoothed_over():
    slots = [slot for slot in range(200) if not 100 <= slot < 105]
    sampled = AddressSamples(slots, [5_000_000 + slot * 10_000_000 for slot in slots], [1] * 195, 0.01)
    spans = spans_from_samples(sampled, [False] * 195, Span(0.0, 2.0, 1, 1.95, 0.0, 0.0))
    assert [span[:2] for span in spans] == [pytest.approx((0, 1)), pytest.approx((1.05, 2))]


def test_system_time_goes_where_samples_are_missing():
    slots = [slot for slot in range(100) if slot not in (40, 41)]
    sampled = AddressSamples(slots, [5_000_000 + slot * 10_000_000 for slot in slots], [1] * 98, 0.01)
    spans = spans_from_samples(sampled, [False] * 98, Span(0.0, 1.1, 1, 0.98, 0.0, 0.04))
    assert [span[:3] for span in spans if span.system > 1e-6] == [
        pytest.approx((0.40, 0.42, 1)),
        pytest.approx((1.0, 1.1, 1)),
    ]
    assert [span.system for span in spans if span.system > 1e-6] == pytest.approx([0.02, 0.02])


@pytest.mark.parametrize(("system_s", "in_long_gap_s"), [(0.04, 0.01), (0.08, 0.03), (0.4, 0.37)])
def test_a_long_gap_is_taken_for_sleep_unless_the_system_time_needs_it(system_s, in_long_gap_s):
    slots = [slot for slot in range(150) if slot not in (20, 60, 90)]
    sampled = AddressSamples(slots, [5_000_000 + slot * 10_000_000 for slot in slots], [1] * 147, 0.01)
    spans = spans_from_samples(sampled, [False] * 147, Span(0.0, 2.0, 1, 1.47, 0.0, system_s))
    assert sum(span.system for span in spans if span.start > 1.4) == pytest.approx(in_long_gap_s)


def polled(run_ms):
    """The milliseconds that are drawn in each 10 ms, for a counter that rose by these amounts."""
    steps = [Step(index / 100, (index + 1) / 100, 0, ms / 1000) for index, ms in enumerate(run_ms) if ms]
    drawn = {round(span.start * 100): round(span.busy * 1000) for span in spans_from_steps(steps, 0.0, 0.0)}
    return [drawn.get(index, 0) for index in range(len(run_ms))]


def test_the_lag_of_a_running_threads_counter_is_not_drawn():
    assert polled([8, 12, 8, 8, 12, 12]) == [10] * 6


def test_a_sleep_between_polls_keeps_its_place():
    assert polled([10, 4, 0, 0, 12, 10]) == [10, 4, 0, 0, 12, 10]


@pytest.mark.parametrize(
    ("samples", "waits", "due", "share"),
    [(1, 1, 10, 0.1), (2, 1, 200, 0.05), (10, 10, 10, 1), (2, 2, 1.5, 1), (20, 10, 200, 0.5), (0, 0, 10, 0)],
)
def test_missing_samples_of_a_worker_count_as_the_last_windows_did(samples, waits, due, share):
    worker = BarrierSamples(0, samples, waits, share=0.0, weight=20)
    worker.close_window(due)
    assert worker.share == pytest.approx(share, abs=0.01)


def test_one_old_sample_does_not_outweigh_new_ones():
    worker = BarrierSamples(0, samples=3, waits=3, share=0.0, weight=1)
    worker.close_window(30)
    assert worker.share == 0.75
