"""Polled run times become steps in time."""

import os
from types import SimpleNamespace

import pytest

from nbcpu.recording.counters import Depth, ThreadCounters


def steps_from(run_ms, peeks=4):
    """Its counter is polled every 10 ms: some peeks, then a full read, and so on."""
    thread = ThreadCounters(os.getpid(), 2**30, 0.0, True)
    readings = iter(f"{ms * 10**6} 0 0\n".encode() for ms in run_ms)
    thread._schedstat = SimpleNamespace(read=lambda keep_open: next(readings))
    counted_s = 0.0
    for tick in range(1, len(run_ms) + 1):
        since, now = (tick - 1) / 100, tick / 100
        if tick % (peeks + 1):
            thread.peek(since, now)
        else:
            counted_s += thread.read(since, now, Depth.TICK)
    assert counted_s == pytest.approx(run_ms[-1] / 1000)
    return [(round(step.start * 1000), round(step.end * 1000), round(step.seconds * 1000)) for step in thread.steps]


def test_the_lag_of_a_running_threads_counter_is_not_drawn():
    assert steps_from([8, 20, 28, 40, 48, 60, 68, 80, 88, 100]) == [(0, 100, 100)]


def test_a_sleep_between_full_reads_keeps_its_place():
    steps = steps_from([10, 20, 20, 20, 30, 40, 50, 60, 70, 80])
    assert steps == [(0, 10, 10), (10, 20, 10), (40, 100, 60)]
