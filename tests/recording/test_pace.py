"""The sampler's rhythm and budgets, on a clock of our own; then on real threads."""

import itertools

import pytest

from nbcpu.recording import pace
from nbcpu.recording.pace import Pace, rhythm_for
from nbcpu.recording.window import Span, Task, Usage, Window
from tests.scripts import evaluate, profile


def load(start, end, work=0.0, spin=0.0, system=0.0, wait=0.0, threads=2):
    """A window in which that many cores did each."""
    length = end - start
    span = Span(start, end, 0, work * length, spin * length, system * length)
    return Window(start, end, [Usage(Task(1, 1, ""), [span], wait_s=wait * length)], live_threads=threads)


def follow(seconds, wake_cost_s, window_cost_s, polling=False, cpus=2, **amounts):
    """When a sampler would wake, and when it would close its windows."""
    plan, wakes, closes = Pace(0.0, 0.01, cpus, has_stack=True), [0.0], [0.0]
    while wakes[-1] < seconds:
        now = wakes[-1]
        if now >= plan.close_at:
            plan.closed(load(closes[-1], now, **amounts), window_cost_s)
            closes.append(now)
        else:
            plan.woke(wake_cost_s * (1 + len(plan.peeks_at)))
        plan.plan(now, polling)
        wakes += [*plan.peeks_at, plan.wake_at]
    return wakes, closes


@pytest.mark.parametrize(
    ("cpus", "amounts", "rhythm"),
    [
        (2, {}, pace.ASLEEP),
        (2, {"work": 1}, pace.SPARE),
        (2, {"work": 0.2, "spin": 0.8}, pace.SPINNING),
        (2, {"work": 1.7, "spin": 0.3}, pace.SMOOTH),
        (2, {"work": 0.5, "spin": 1.5}, pace.CROWDED_SPINNING),
        (2, {"work": 1.4, "system": 0.6}, pace.CROWDED),
        (2, {"work": 2, "wait": 2}, pace.CROWDED),
        (1, {"work": 1}, pace.SMOOTH),
        (16, {"work": 8, "spin": 8}, pace.SMOOTH),
        (16, {"work": 5, "spin": 11}, pace.CROWDED_SPINNING),
        (128, {"work": 64}, pace.SPARE),
        (128, {"work": 110, "spin": 15}, pace.SMOOTH),
    ],
)
def test_each_load_has_its_rhythm(cpus, amounts, rhythm):
    assert rhythm_for(load(0, 1, **amounts), cpus) == rhythm


@pytest.mark.parametrize(("threads", "running", "rhythm"), [(16, 0.7, "CROWDED"), (16, 0.3, "SPARE"), (11, 1, "SPARE")])
def test_a_full_team_that_pauses_is_still_spared(threads, running, rhythm):
    usages = [Usage(Task(1, cpu, ""), [Span(0, running, cpu, running, 0.0, 0.0)]) for cpu in range(threads)]
    assert rhythm_for(Window(0, 1, usages), 16) == getattr(pace, rhythm)


def test_most_polls_of_a_working_team_are_peeks_that_keep_the_beat():
    plan = Pace(0.0, 0.01, 2, has_stack=False)
    plan.closed(load(5, 7, work=2), 0.0)
    plan.tick_at, plan.look_at = 7, 8
    plan.plan(7, polling=True)
    assert [*plan.peeks_at, plan.wake_at] == pytest.approx([7 + index / 100 for index in range(1, 11)])
    assert not plan.lightly


def test_a_team_that_works_on_every_cpu_loses_under_half_a_percent():
    wakes, closes = follow(60, 0.00025, 0.003, work=1.8, spin=0.2)
    assert 330 < len(wakes) < 450
    assert (len(wakes) * 0.00025 + len(closes) * 0.003) / 60 < 0.005


def test_polling_keeps_the_interval_while_it_can_afford_to():
    assert len(follow(10, 0.0002, 0.002, polling=True, work=2)[0]) == pytest.approx(1000, rel=0.03)
    assert len(follow(10, 0.0008, 0.002, polling=True, work=2)[0]) < 350


def test_hundreds_of_sleeping_threads_are_read_less_often():
    wakes, closes = follow(30, 0.001, 0.025, polling=True, work=0.04, threads=512)
    assert (len(wakes) * 0.001 + len(closes) * 0.025) / 30 < 0.03
    assert max(later - earlier for earlier, later in itertools.pairwise(closes)) < 3.2


def test_new_threads_end_a_steady_spell():
    plan = Pace(0.0, 0.01, 2, has_stack=True)
    plan.closed(load(5, 7, work=2), 0.0)
    assert plan.close_at == 9
    joined = load(7, 9, work=2)
    joined.arrivals.append(Task(1, 2, ""))
    plan.closed(joined, 0.0)
    assert plan.close_at == pytest.approx(9.1)


def test_a_window_that_was_cut_short_is_followed_by_a_close_look():
    plan = Pace(0.0, 0.01, 2, has_stack=True)
    plan.closed(load(5, 7, work=2), 0.0)
    plan.closed(load(7, 8, work=1.7), 0.0)
    assert (plan.rhythm, plan.close_at) == (pace.CROWDED, pytest.approx(8.1))


TEAM = """
import hashlib
data = bytes(1 << 20)
def work(seconds, then=lambda: None):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        hashlib.sha256(data).digest()
    then()
def in_turns():
    for _ in range(10):
        time.sleep(0.06); work(0.04)
"""


@pytest.mark.parametrize("source", ["perf", "procfs"])
def test_the_end_of_a_smooth_spell_is_drawn_where_it_was(source):
    code = """
with nbcpu.profile() as p:
    (other := threading.Thread(target=work, args=(2.0, in_turns))).start()
    work(2.0)
    other.join()
timeline = p._record.timeline
work_s, system_s = timeline.work.dense(timeline.length), timeline.system.dense(timeline.length)
cores = [(a + b) / timeline.step_s for a, b in zip(work_s, system_s)]
result = cores, p.summary.samples / p.summary.wall_s
    """
    cores, rate = evaluate(TEAM + code, {"NBCPU_SOURCES": source})
    assert sum(cores[50:190]) / 140 > 1.7
    assert sum(cores[215:295]) / 80 == pytest.approx(0.4, abs=0.12)
    assert sum(busy < 0.2 for busy in cores[215:295]) > 30
    assert rate > (99 if source == "perf" else 60)


def test_a_thread_that_wakes_in_a_long_window_loses_no_samples(perf):
    setup = TEAM + "late = threading.Thread(target=lambda: (time.sleep(1.75), work(1.6))); late.start()"
    block = "(other := threading.Thread(target=work, args=(1.45,))).start(); work(3.0); other.join(); late.join()"
    result = profile(setup, block)
    assert result["summary"]["max_gap_s"] <= 0.01
    assert result["summary"]["cpu_s"] == pytest.approx(result["os_s"], rel=0.01)
