"""The trace against the Trace Event Format: required keys, microseconds, and slices that nest."""

import json
from collections import defaultdict

import pytest

from nbcpu.model.merge import merge
from nbcpu.model.profile import Mark
from nbcpu.views.perfetto import trace
from tests import built

REQUIRED = {"X": {"ts", "dur", "tid"}, "C": {"ts", "args"}, "M": {"args", "tid"}}
CROSSING = (Mark("outer", 0.1, 0.5), Mark("inner", 0.2, 0.3), Mark("crossing", 0.4, 0.7))


def events_of(record, phase=None):
    events = json.loads(json.dumps(trace(record), allow_nan=False, ensure_ascii=False).encode())["traceEvents"]
    return [event for event in events if phase in (None, event["ph"])]


@pytest.mark.parametrize(
    "record", [built.profile(marks=CROSSING), built.hostile_profile(), merge([built.profile(), built.profile()])]
)
def test_events_are_well_formed_and_slices_nest(record):
    tracks = defaultdict(list)
    for event in events_of(record):
        assert REQUIRED[event["ph"]] | {"name", "pid"} <= event.keys()
        assert all(
            type(event[key]) is int and 0 <= event[key] < 2**31 for key in {"pid", "tid", "ts", "dur"} & {*event}
        )
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    named = [(event["pid"], event["tid"]) for event in events_of(record, "M") if event["name"] == "thread_name"]
    assert sorted(named) == sorted(tracks)
    for spans in tracks.values():
        assert not any(
            start < other_start < end < other_end for start, end in spans for other_start, other_end in spans
        )


def test_the_threads_slices_add_up_to_the_profile():
    record = built.profile()
    used_s = sum(event["args"].get("cpu_s", 0) for event in events_of(record, "X"))
    assert used_s == pytest.approx(record.summary.cpu_s + record.summary.tail_cpu_s, rel=1e-3)
    assert {event["tid"] for event in events_of(record, "X") if event["name"] == "spin"} == {101}


def test_marks_keep_their_times_in_microseconds():
    (inner,) = [event for event in events_of(built.profile(marks=CROSSING), "X") if event["name"] == "inner"]
    assert (inner["ts"], inner["dur"]) == (200_000, 100_000)


def test_a_later_host_starts_later():
    early = built.profile(host="a")
    record = merge([early, built.profile(host="b", started_at=early.started_at + 0.25)])
    assert [event["ts"] for event in events_of(record, "X") if event["name"] == "cell"] == [0, 250_000]
