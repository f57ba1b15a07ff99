"""A recording where the system shows a process's threads only to itself, as macOS does."""

import time
from types import SimpleNamespace

import pytest

from nbcpu.recording.own_threads import OwnThreads
from nbcpu.system.process import ThreadInfo
from tests.experiments.elsewhere import like
from tests.scripts import evaluate


@pytest.mark.parametrize(
    ("after", "process_s", "expected"),
    [
        ([1.5, 0.5, 3.25, 0.125], 0.875, [0.5, 0.0, 0.25, 0.125]),
        ([1.5, 3.0], 4.0, [0.5]),  # the second has ended
        ([1.5, 3.0, 0.125], 4.0, [0.5]),  # and another has begun
        ([1.5, 3.0, 3.5], 1.0, [0.5]),  # they add up to more than the process used
    ],
)
def test_threads_whose_positions_have_shifted_are_not_told_apart(after, process_s, expected, monkeypatch):
    lists = ([ThreadInfo(at, user_s, 0.0) for at, user_s in enumerate(each, 1)] for each in ([1.0, 0.5, 3.0], after))
    monkeypatch.setattr(time, "process_time", iter([0.0, process_s]).__next__)
    own = OwnThreads(SimpleNamespace(is_posix=True, names_threads=False, threads=lists.__next__))
    assert [thread.cpu_s for thread in own.read()] == expected


@pytest.mark.live
@pytest.mark.cpu
def test_the_kernel_counts_its_own_threads_and_a_child_is_one_row(tmp_path_factory):
    code = """
        done, busy = threading.Event(), threading.Event()
        script = "import time\\nwhile time.process_time() < 0.3: pass\\nprint(flush=True); input()"
        with nbcpu.profile() as p:
            threading.Thread(target=lambda: (burn(0.4), busy.set(), done.wait()), daemon=True).start()
            burn(0.2)
            child = subprocess.Popen([sys.executable, "-S", "-c", script], stdin=-1, stdout=-1)
            child.stdout.readline(), busy.wait()
        child.communicate(b"\\n")
        result = p.to_dict() | {"child": child.pid}
    """
    result = evaluate(code, like("macos", tmp_path_factory))
    rows = [row for row in result["threads"] if row["cpu_s"] > 0.1]
    own = {row["owner"]: row["cpu_s"] for row in rows if row["pid"] != result["child"]}
    assert own == pytest.approx({"main": 0.2, "unknown": 0.4}, abs=0.08)
    assert [row["cpu_s"] for row in rows if row["pid"] == result["child"]] == pytest.approx([0.3], abs=0.05)
    assert sum(row["cpu_s"] for row in result["threads"]) == pytest.approx(result["summary"]["cpu_s"], abs=0.002)
    assert any("only to itself" in notice for notice in result["notices"])
