"""busy-polling: loops that only wait, and loops that look like them."""

from dataclasses import replace

import pytest

from tests.diagnosis.acted import acted, actor, mix, problems

RETRY = "while not stop.is_set():\n  try:\n    item = {}\n  except Nothing:\n    continue\n  handle(item)"
SELECT = "while on:\n  ready, _, _ = select.select([s], [], [], 0)\n  if ready:\n    s.recv(9)"
GET = "f:3 lib/queue.py/get"

# The source, and the shares of its stacks.
POLLS = {
    "a queue": (RETRY.format("q.get_nowait()"), {"f:1": 0.2, GET: 0.8}),
    "a queue with some work": (RETRY.format("q.get(False)"), {GET: 0.75, "f:6 handle:20": 0.25}),
    "a socket": (RETRY.format("s.recv(9)"), {"f:3": 0.9, "f:4": 0.1}),
    "select": (SELECT, {"f:2": 0.95, "f:3": 0.05}),
    "a selector": ("while on:\n  for key, _ in sel.select(pause):\n    handle(key)", {"f:2": 1.0}),
    "take if ready": ("while on:\n  item = pipe.recv() if pipe.poll() else None", {"f:2": 1.0}),
    "a pipe": ("while not pipe.poll(): pass", {"f:1 multiprocessing/connection.py/poll": 1.0}),
    "sleep(0)": ("while not done:\n  time.sleep(0)", {"f:2": 1.0}),
    "threads": ("while any(t.is_alive() for t in ts):\n  pass", {"f:1 <genexpr>:1 threading.py/is_alive": 1.0}),
    "with a count": ("while not job.done():\n  turns += 1", {"f:1": 0.8, "f:2": 0.2}),
    "a flag": ("while not self.done:\n  pass", {"f:1": 0.7, "f:2": 0.3}),
    "a dict": ("while not state.get('done'):\n  pass", {"f:1": 1.0}),
    "asyncio": (
        "while not task.done():\n  await asyncio.sleep(0)",
        {"asyncio/base_events.py/run_forever": 0.92, "asyncio/base_events.py/run_forever f:2": 0.08},
    ),
}
WORKS = {
    "a full queue": (RETRY.format("q.get_nowait()"), {GET: 0.6, f"{GET} threading.py/notify": 0.4}),
    "a busy socket": (RETRY.format("s.recv(9)"), {"f:3": 1.0}),
    "select with traffic": (SELECT, {"f:2": 0.7, "f:4": 0.3}),
    "a drain": ("while not q.empty():\n  q.get()", {"f:1": 0.99, "f:2": 0.01}),
    "a blocking read": ("while True:\n  data = s.recv(9)\n  if not data: break", {"f:2": 1.0}),
    "counting": ("while not stop.is_set():\n  n += 1", {"f:1": 0.99, "f:2": 0.01}),
    "a scan": ("while a[i] != b[i]:\n  i += 1", {"f:1": 1.0}),
    "a search in a list": ("while todo:\n  if todo[0] in seen:\n    del todo[0]", {"f:2": 1.0}),
    "a helper that works": ("while not f():\n  pass", {"g:1": 0.1, "g:1 f:40": 0.9}),
    "a frame's select": ("while more:\n  out = frame.select(columns)", {"f:2": 1.0}),
    "an array": ("while more:\n  out = np.empty(size)", {"f:2": 1.0}),
    "yielding between items": ("while i < n:\n  i += 1\n  await asyncio.sleep(0)", {"f:3": 1.0}),
    "other tasks": ("while not task.done():\n  await asyncio.sleep(0.1)", {"f:2": 1.0}),
    "a library's task": ("while not task.done():\n  await asyncio.sleep(pause)", {"f:2 aiohttp/http.py/feed": 1.0}),
    "the clock": ("while time.time() < end:\n  pass", {"f:1": 1.0}),
    "broken source": ("while (not done:\n  pass", {"f:1": 1.0}),
}


def looping(source, shares, load=1.0):
    return acted(actor(*mix(shares, load)), source=source)


@pytest.mark.parametrize(("source", "shares"), POLLS.values(), ids=POLLS)
def test_a_loop_that_only_asks_is_found_with_its_function(source, shares):
    found = problems(looping(source, shares))
    assert (list(found), found["busy-polling"].evidence["function"]) == (["busy-polling"], "f")
    assert found["busy-polling"].cost_s == pytest.approx(4 * (1 - shares.get("f:6 handle:20", 0)), rel=0.21)


@pytest.mark.parametrize(("source", "shares"), WORKS.values(), ids=WORKS)
def test_a_loop_that_works_is_no_alarm(source, shares):
    assert problems(looping(source, shares)) == {}


def test_a_poll_that_pauses_or_blocks_is_no_alarm():
    assert problems(looping(*POLLS["sleep(0)"], load=0.02)) == {}
    assert problems(looping("while not items:\n  changed.wait(1)", {"f:2": 1.0}, load=0.3)) == {}


def test_without_stacks_or_source_nothing_is_claimed():
    record = looping(*POLLS["a queue"])
    assert problems(replace(record, call_tree=None)) == problems(replace(record, excerpts=())) == {}


def test_the_pollers_of_many_workers_are_one_finding():
    source, shares = POLLS["a pipe"]
    record = acted(*(actor(*mix(shares), pid=pid) for pid in range(1, 129)), cpus=128, source=source)
    (finding,) = problems(record).values()
    assert (finding.evidence["threads"], finding.cost_s) == (128, pytest.approx(512))
