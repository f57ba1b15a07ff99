"""A real recording, replayed: a child process, then OpenBLAS products with sleeps between them."""

import pytest

from nbcpu.diagnosis.diagnose import diagnose
from nbcpu.recording.builder.builder import Builder, replay
from nbcpu.recording.events import Window
from tests.recording import recorded

STREAM, OWN_S = recorded.read()
RECORD = replay(STREAM)


def test_every_table_adds_up_to_what_the_workload_counted():
    timeline, cpu_s = RECORD.timeline, RECORD.summary.cpu_s
    assert cpu_s == pytest.approx(OWN_S, abs=0.02)
    assert sum(thread.cpu_s for thread in RECORD.threads) == pytest.approx(cpu_s)
    assert sum(core.own_s for core in RECORD.cores) == pytest.approx(cpu_s)
    assert sum(line.cpu_s for line in RECORD.lines) == pytest.approx(cpu_s)
    drawn_s = sum(sum(row.values) for row in (timeline.work, timeline.spin, timeline.system))
    assert drawn_s == pytest.approx(cpu_s + sum(thread.tail_cpu_s for thread in RECORD.threads), rel=1e-4)


def test_work_spin_and_waits_are_where_the_cell_put_them():
    lines = {line.line: line for line in RECORD.lines}
    assert (lines[4].wall_s, lines[4].spin_s) == pytest.approx((0.6, 0.6), rel=0.2)
    assert lines[3].pool_work_s > 2 * lines[4].pool_work_s
    assert [process.name for process in RECORD.processes] == ["python -c"] * 2
    assert [thread.owner for thread in RECORD.threads[:3]] == ["main", "openblas", "main"]
    assert RECORD.threads[2].cpu_s == pytest.approx(lines[1].cpu_s, abs=0.03)
    assert 0.05 < RECORD.summary.tail_s < 0.15
    assert [finding.code for finding in diagnose(RECORD).findings if finding.severity == "problem"] == ["spin-wait"]


def test_snapshots_on_the_way_grow_into_the_same_profile():
    builder, walls = Builder(), []
    for event in STREAM:
        builder.add(event)
        if isinstance(event, Window):
            walls.append(builder.snapshot().summary.wall_s)
    assert builder.snapshot() == RECORD
    assert walls == sorted(walls)
    assert len(set(walls)) > 5
