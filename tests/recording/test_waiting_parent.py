"""Where clocks count in ticks, a parent that only waits seems never to run, yet it holds its children's time."""

import pytest

from tests.recording.simulated import Busy, Simulation


def test_a_childs_last_window_is_counted(monkeypatch):
    threads = [Busy(1, 1, share=0.0), Busy(2, 2, 0.4, born=0.01, ends=1.38), Busy(2, 3, born=0.55, ends=1.38)]
    record = Simulation(monkeypatch, threads, tick_s=0.01, thread_s=0.003).record(1.39)
    assert record.summary.cpu_s == pytest.approx(sum(thread.run_s(1.39) for thread in threads), abs=0.02)
