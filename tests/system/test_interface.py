"""Each back end keeps the interface's contract, tried on this process and on a child."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from nbcpu.model.errors import BadValueError
from nbcpu.system import current_system
from nbcpu.system.portable.process import PsutilProcess
from nbcpu.system.portable.system import PortableSystem


@pytest.fixture(params=["procfs", "psutil", "portable"])
def system(request):
    return PortableSystem() if request.param == "portable" else current_system(request.param)


def test_the_variable_chooses_a_poorer_source(monkeypatch):
    monkeypatch.setenv("NBCPU_SOURCES", " PSUTIL")
    assert (current_system().source, current_system().can_fork) == ("psutil", False)
    monkeypatch.setenv("NBCPU_SOURCES", "procfs")
    with pytest.raises(OSError, match="NBCPU_SOURCES turns perf off"):
        current_system().open_ring(os.getpid(), 1.0)
    monkeypatch.setenv("NBCPU_SOURCES", "dtrace")
    with pytest.raises(BadValueError, match="must be perf, procfs or psutil"):
        current_system()


def test_threads_are_listed_with_what_the_system_says_it_knows(system):
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    listed = {info.tid: info for info in system.threads(libraries=True)}
    done.set()
    thread.join()
    own, other = listed[threading.get_native_id()], listed[thread.native_id]
    assert own.user_s > 0
    assert (bool(own.name), bool(own.running), "python" in (other.library or "")) == (system.names_threads,) * 3


def test_a_process_that_is_gone_is_unknown_and_no_error(system):
    gone = 2**22 + 1  # above Linux's highest id
    assert (system.threads(gone), system.affinity(gone), system.start_environment(gone)) == ([], None, None)
    assert system.follow(gone, []).find_new([]) == []


def test_variables_that_only_c_code_sees(system):
    os.putenv("NBCPU_TEST_PUTENV", "a=b")
    seen = system.c_environment()["NBCPU_TEST_PUTENV"]
    os.unsetenv("NBCPU_TEST_PUTENV")
    assert seen == "a=b"


@pytest.mark.live
def test_descendants_are_found_parents_first_and_hidden_ones_left_out(system):
    command = ["sh", "-c", f"{sys.executable} -c 'print(flush=True); input()' '' x; true"]
    shown, hidden = (subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2))
    shown.stdout.readline(), hidden.stdout.readline()
    finder = system.follow(os.getpid(), [hidden.pid])
    found = finder.find_new([])
    pids, python = [reader.pid for reader in found], next(each for each in found if each.status.parent == shown.pid)
    assert (pids[0], pids.index(shown.pid) < pids.index(python.pid)) == (os.getpid(), True)
    assert not any(hidden.pid in (reader.pid, reader.status.parent) for reader in found)
    assert (finder.find_new(pids), python.command()[-2:], python.thread_ids([])) == ([], ["", "x"], [python.pid])
    shown.communicate(b"\n"), hidden.communicate(b"\n")
    finder.close()
    assert (python.cpu_time(), python.read_status()) == (None, False)


def test_a_thread_id_that_passes_to_another_thread_brings_no_time_with_it():
    """As on macOS, where an id is a position in a list."""
    times = {1: 1.0, 2: 0.5, 3: 9.0}
    total = sum(times.values())
    process = SimpleNamespace(pid=7, cpu_times=lambda: (total, 0.0), threads=lambda: [(*t, 0.0) for t in times.items()])
    reader = PsutilProcess(process)
    reader.cpu_time()
    times, total = {1: 1.25, 2: 9.0}, total + 0.25
    reader.cpu_time()
    assert [reader.thread(tid).run_times(False).run_ns / 1e9 for tid in reader.thread_ids([])] == [1.25, 0.5]
