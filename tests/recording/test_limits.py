"""Where parts of the system are missing or refused, nbcpu says so and keeps the totals."""

import os
import textwrap

import pytest

from tests.scripts import evaluate, labels, profile

SPINNER = "import numpy; a = numpy.ones((300, 300))", "for _ in range(25):\n    a @ a; time.sleep(0.03)"


@pytest.mark.cpu
def test_where_perf_and_stops_are_closed_spin_is_estimated_and_the_way_to_allow_it_is_given():
    result = profile(*SPINNER, {"NBCPU_SOURCES": "procfs"})
    assert (result["summary"]["spin_method"], labels(result)) == ("estimated", ["spin-wait"])
    assert "estimated" in result["findings"][0]["message"]
    assert any("NBCPU_SOURCES turns stops off" in notice for notice in result["notices"])


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test runs without privileges already")
@pytest.mark.cpu
def test_a_user_without_privileges(perf):
    # Reading files is the one right kept, since the interpreter may lie in root's home.
    caps = "-all,+dac_read_search"
    nobody = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        f"--inh-caps={caps}",
        f"--ambient-caps={caps}",
    ]
    result = profile(*SPINNER, prefix=["prlimit", "--memlock=65536", *nobody])
    assert (result["summary"]["spin_method"], labels(result), result["notices"]) == ("measured", ["spin-wait"], [])


@pytest.mark.cpu
def test_with_no_schedstat_load_or_cgroup_those_are_unknown():
    code = """
        from nbcpu.api.profiling import attach
        from nbcpu.system.linux import procfs
        real = procfs.read
        def as_in_gvisor(path):
            if str(path) == "/proc/stat":
                return b"cpu  0 0 0 0 0 0 0 0\\ncpu0 0 0 0 0 0 0 0 0\\n"
            return None if str(path).endswith(("schedstat", "cgroup", "syscall", "/io")) else real(path)
        procfs.read = as_in_gvisor
        work = "from time import *\\nsleep(0.4)\\nwhile process_time() < 1: sum(range(9999))\\nsleep(0.2)"
        child = subprocess.Popen([sys.executable, "-c", work])
        time.sleep(0.1)
        result = attach(child.pid, 0.01, lambda: False).to_dict()
    """
    result = evaluate(code, {"NBCPU_SOURCES": "procfs"})
    assert result["summary"]["cpu_s"] == pytest.approx(1, abs=0.08)
    assert result["summary"]["runqueue_wait_s"] is result["summary"]["io_bytes"] is result["machine"]["quota"] is None
    assert {core["other_s"] for core in result["cores"]} == {None}
    assert sum("unknown" in notice for notice in result["notices"]) >= 2
    assert labels(result) == []


@pytest.mark.cpu
def test_psutil_says_what_it_cannot_know():
    result = profile(*SPINNER, {"NBCPU_SOURCES": "psutil"})
    summary = result["summary"]
    assert [summary[key] for key in ("spin_s", "work_s", "spin_method", "runqueue_wait_s")] == [None] * 4
    assert {thread["spin_s"] for thread in result["threads"]} == {None}
    assert (labels(result), labels(result, "note")) == ([], ["spin-wait"])
    assert result["pools"][0]["library"] == "openblas"


@pytest.mark.live
def test_the_psutil_path_needs_no_linux_only_module():
    code = """
        import psutil, importlib
        sys.modules.update(fcntl=None, resource=None, termios=None, pwd=None)
        for name in ("sched_getaffinity", "sched_setaffinity", "fork", "register_at_fork", "sysconf", "RTLD_NOLOAD"):
            delattr(os, name)
        for name in "api.profiling api.threads api.tuning recording.sampler.__main__".split():
            importlib.import_module(f"nbcpu.{name}")
        result = len(nbcpu.threads().threads)
    """
    assert evaluate(code, {"NBCPU_SOURCES": "psutil"}) == 1


@pytest.mark.cpu
def test_hundreds_of_busy_threads_fit_the_usual_limits():
    block = """
        threads = [threading.Thread(target=doze) for _ in range(700)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    setup = "def doze():\n    for _ in range(12): time.sleep(0.1); burn(0.0001)"
    result = profile(setup, textwrap.dedent(block), prefix=["prlimit", "--nofile=1024", "--memlock=65536"])
    assert result["summary"]["cpu_s"] == pytest.approx(result["os_s"], rel=0.03)
    assert len(result["threads"]) >= 700
