"""Kernels on systems that lack or refuse something: every magic works, and its view says what is unknown."""

import os
import shlex
import subprocess

import pytest

from tests.kernel import Kernel
from tests.no_perf import WITHOUT_PERF
from tests.notebook.recovery import assert_profiles

pytestmark = pytest.mark.live

BURN = "import time\nend = time.thread_time() + 0.3\nwhile time.thread_time() < end: sum(range(5000))"
# As sitecustomize.py it is in every Python that the kernel starts: the sampler and the re-runs too.
HIDE_FILES = """
import errno, os, re, sys
def refuse(event, args):
    if event == "open" and re.search(r"schedstat$|^/proc/.*/cgroup$|^/sys/fs/cgroup/", str(args[0])):
        raise OSError(errno.{error}, os.strerror(errno.{error}), args[0])
sys.addaudithook(refuse)
"""


def after_mounting(*mount):
    """A prefix for a command that alone sees this mount, which ends with it."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    prefix = [*unshare, "sh", "-c", f'mount {shlex.join(map(str, mount))} && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a private mount is not allowed here")
    return prefix


def profile_of_work(kernel, flags=""):
    """The profile of a busy cell and the HTML of its live view, once value, totals and plots are seen to be right."""
    run = kernel.run(f"%%cpuprofile -o p {flags}\n{BURN}\nprint(6 * 7)")
    profile, shown = kernel.value("p.to_dict()"), kernel.view(run).html
    assert [line for line in (run.stdout + run.stderr).splitlines() if "will run once" not in line] == ["42"]
    assert profile["summary"]["cpu_s"] == pytest.approx(0.3, abs=0.08)
    assert "<iframe" in shown
    assert "image/png" in run.displays[-1]
    return profile, shown


def profiles_of_work(kernel):
    """In the kernel, and in a new process."""
    threads = kernel.run("%threads")
    assert (threads.stderr, "MainThread" in kernel.view(threads).html) == ("", True)
    yield profile_of_work(kernel)
    yield profile_of_work(kernel, "--fresh")
    assert_profiles(kernel)


@pytest.mark.skipif(bool(os.environ.get("NBCPU_SOURCES")), reason="perf is never asked for")
def test_perf_is_denied(tmp_path):
    with Kernel(cwd=tmp_path, prefix=WITHOUT_PERF) as kernel:
        for profile, _ in profiles_of_work(kernel):
            assert (profile["sources"], profile["summary"]["spin_method"]) == ("procfs", "measured")


@pytest.mark.parametrize(("error", "sources"), [("ENOENT", "procfs"), ("EACCES", "perf")])
def test_schedstat_and_cgroup_files_are_missing_or_unreadable(tmp_path, error, sources):
    (tmp_path / "sitecustomize.py").write_text(HIDE_FILES.format(error=error))
    with Kernel({"PYTHONPATH": str(tmp_path), "NBCPU_SOURCES": sources}, cwd=tmp_path) as kernel:
        for profile, shown in profiles_of_work(kernel):
            assert profile["summary"]["runqueue_wait_s"] is profile["machine"]["quota"] is None
            assert "run-queue waits are unknown" in shown


@pytest.mark.skipif(os.geteuid() != 0, reason="every other test runs without privileges already")
def test_the_user_is_not_root(tmp_path):
    # Reading files is the one right kept, since the interpreter may lie in root's home.
    caps = [f"--{kind}-caps=-all,+dac_read_search" for kind in ("inh", "ambient")]
    nobody = ["prlimit", "--memlock=65536", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", *caps]
    with Kernel({"HOME": str(tmp_path)}, cwd=tmp_path, prefix=nobody) as kernel:
        assert kernel.value("__import__('os').getuid()") == 65534
        for profile, _ in profiles_of_work(kernel):
            assert max(profile["lines"], key=lambda line: line["wall_s"])["line"] == 3
        refused = kernel.run("%%cpuprofile --save p.nbcpu\nran = True", check=False)
        assert "p.nbcpu': Permission denied" in refused.stderr
        assert not kernel.value("'ran' in globals()")


@pytest.mark.cpu
def test_the_cpu_numbers_have_gaps(tmp_path):
    ours = max(os.sched_getaffinity(0))
    cpus = [ours, ours + 3, ours + 4, ours + 70]
    (tmp_path / "online").write_text(",".join(map(str, cpus)))
    prefix = [*after_mounting("--bind", tmp_path / "online", "/sys/devices/system/cpu/online"), "taskset", "-c"]
    with Kernel(cwd=tmp_path, prefix=[*prefix, str(ours)]) as kernel:
        for profile, shown in profiles_of_work(kernel):
            used = {core["cpu"]: core["own_s"] for core in profile["cores"]}
            assert used == pytest.approx(dict.fromkeys(cpus, 0) | {ours: 0.3}, abs=0.08)
            assert f"{ours} (1 of 4)" in shown
        assert f"CPU {ours + 1} is not among" in kernel.run(f"%threads --affinity {ours + 1}", check=False).stderr


def test_the_disk_is_full(tmp_path):
    prefix = after_mounting("-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path)
    with Kernel({"TMPDIR": str(tmp_path)}, prefix=prefix) as kernel:
        kernel.run(f"import os, pathlib, tempfile\nos.chdir({str(tmp_path)!r})\ndata = bytes(100_000)")
        kernel.run("assert tempfile.gettempdir() == os.getcwd()\npathlib.Path('p.nbcpu').write_text('older')")
        fill = "try: pathlib.Path('filler').write_bytes(bytes(5_000_000))\nexcept OSError: pass"
        run = kernel.run(f"%%cpuprofile -o p --save p.nbcpu\n{fill}\n42")
        assert (run.results, len(run.displays), kernel.value("p.summary.outcome")) == (["42"], 2, "ok")
        assert "was not saved" in run.stderr
        assert "No space left" in run.stderr

        for magic in ("%%cpuprofile --fresh", "%%cputune"):
            run = kernel.run(f"{magic}\nlen(data)", check=False)
            assert (run.reply["ename"], run.traceback) == ("UsageError", "")
            assert str(tmp_path) in run.stderr
        view = kernel.view(kernel.run("%%cpuprofile\nprint('size', len(data))"))
        view.click("Re-run")
        kernel.until(lambda: view.find("Run in place"))
        assert str(tmp_path) in view.html
        assert_profiles(kernel)
        assert kernel.value("[sorted(os.listdir()), open('p.nbcpu').read()]") == [["filler", "p.nbcpu"], "older"]

        kernel.run("os.remove('filler')")
        view.click("Re-run")
        view.wait_for("size 100000")


@pytest.fixture(scope="module")
def with_psutil(tmp_path_factory):
    with Kernel({"NBCPU_SOURCES": "psutil"}, cwd=tmp_path_factory.mktemp("psutil")) as kernel:
        kernel.run("import numpy, os, time")
        yield kernel


def test_psutil_gives_cores_threads_and_pools_and_says_what_it_cannot_know(with_psutil):
    for profile, shown in profiles_of_work(with_psutil):
        assert profile["sources"] == "psutil"
        assert [core["cpu"] for core in profile["cores"]] == [place["cpu"] for place in profile["machine"]["cpus"]]
        assert max(profile["threads"], key=lambda thread: thread["cpu_s"])["owner"] == "main"
        assert "openblas" in [pool["library"] for pool in profile["pools"]]
        assert profile["summary"]["spin_s"] is profile["summary"]["runqueue_wait_s"] is None
        assert '<b>unknown</b> <span class="dim">wasted in spin' in shown
        assert "Only psutil" in shown
    assert "Only psutil" in with_psutil.run("%threads").text


def test_psutil_reruns_under_other_settings(with_psutil):
    view = with_psutil.view(with_psutil.run("%%cpuprofile\nprint('policy', os.getenv('OMP_WAIT_POLICY'))"))
    view.set("Wait policy", "passive")
    view.click("Re-run")
    view.wait_for("policy PASSIVE")
    assert view.state("Show")["_options_labels"] == ["First run", "Baseline", "Run 1"]


@pytest.mark.cpu
def test_psutil_tunes(with_psutil):
    with_psutil.run("pause = 0.1")
    run = with_psutil.run("%%cputune -o t --param pause=0.01 --budget 3\ntime.sleep(pause)")
    assert (run.stderr, with_psutil.value("[t.improved, t.recipe.params]")) == ("", [True, {"pause": 0.01}])
    assert "Use pause=0.01" in with_psutil.view(run).html


USE_UP_DESCRIPTORS = """
import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (200, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
held = []
try:
    while True: held.append(os.open(os.devnull, os.O_RDONLY))
except OSError: pass
"""


@pytest.mark.parametrize("profiled_before", [False, True])
def test_with_no_free_descriptor_the_cell_still_runs_once(tmp_path, profiled_before):
    with Kernel(cwd=tmp_path) as kernel:
        if profiled_before:
            kernel.run("%%cpuprofile\npass")
        kernel.run(f"runs = 0\n{USE_UP_DESCRIPTORS}")
        lines = ["%%cpuprofile", "%%threads 1 --affinity all", "%%cpuprofile --save p.nbcpu"]
        for count, line in enumerate(lines, 1):
            run = kernel.run(f"{line} -o p\nruns += 1\nruns")
            assert run.results == [str(count)]
            assert kernel.value("p is not None") or "too many open files" in run.stderr.lower(), run.stderr
        failed = kernel.run("%%cpuprofile --save p.nbcpu\n1 / 0", check=False)
        assert (failed.reply["ename"], "During handling" in failed.traceback) == ("ZeroDivisionError", False)
        for line in ("%%cpuprofile --fresh", "%%cputune"):
            assert kernel.run(f"{line}\nruns += 1", check=False).reply["ename"] == "UsageError"
        kernel.run("assert runs == 3\nfor each in held: os.close(each)")
        assert_profiles(kernel)


def test_a_fault_of_ours_before_the_cell_does_not_keep_it_from_running(kernel):
    kernel.run("import nbcpu.notebook.recorded as recorded\nreal, recorded.run_recorded = recorded.run_recorded, None")
    try:
        run = kernel.run("%%cpuprofile -o p --threads 1\n6 * 7")
    finally:
        kernel.run("recorded.run_recorded = real")
    assert (run.results, kernel.value("p")) == (["42"], None)
    assert "without a profile and with the kernel's own threads" in run.stderr
