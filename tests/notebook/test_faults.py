"""Whatever goes wrong, the cell's result survives, the user is told, and the next profile works."""

import contextlib
import re
import signal

import psutil
import pytest

from tests.kernel import Kernel

HELPERS = "__import__('importlib').import_module('nbcpu.machine.helpers').helper_pids()"
HOSTILE = "</script><img src=x onerror=alert(1)>\"'[]{}\x1b[31m\x1b]0;title\x07\n\udcff"
# Has a function of nbcpu's do something first, once, so that a fault comes at an exact stage.
SABOTAGE = """
import importlib, signal
def sabotage(module, path, action):
    *owners, name = path.split('.')
    owner = importlib.import_module(module)
    for step in owners: owner = getattr(owner, step)
    real = getattr(owner, name)
    def once(*args, **options):
        setattr(owner, name, real)
        action()
        return real(*args, **options)
    setattr(owner, name, once)
"""
STAGES = {
    "start": ("nbcpu.recording.link", "Link.answer"),
    "tail": ("nbcpu.api.profiling", "Recording.stop"),
    "drawing": ("nbcpu.notebook.showing", "static_bundle"),
    "widgets": ("nbcpu.views.plots", "profile_frame"),
}


@pytest.fixture
def kernel(kernel):
    yield kernel
    assert_profiles(kernel)


def assert_profiles(kernel):
    run = kernel.run("%%cpuprofile -o next_one\ntime.sleep(0.1)\n'next'")
    assert (run.results, run.stderr, len(run.displays)) == (["'next'"], "", 2)
    assert kernel.value("next_one.summary.samples") > 0


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(("fault", "message"), [(signal.SIGKILL, "lost"), (signal.SIGSTOP, "stopped")])
def test_the_sampler_is_killed_or_stopped(kernel, fault, message):
    cell = f"(sampler,) = {HELPERS}\nos.kill(sampler, {fault.value})\ntime.sleep(0.2)\n42"
    run = kernel.run(f"%%cpuprofile -o p\n{cell}")
    assert run.results == ["42"]
    assert f"sampler was {message}" in run.text
    assert kernel.value("p.summary.wall_s") >= 0.2


@pytest.mark.parametrize("stage", STAGES)
def test_interrupt_outside_the_cell(kernel, stage):
    kernel.run(
        f"{SABOTAGE}\nimport numpy\nx = 0\nsabotage(*{STAGES[stage]}, lambda: signal.raise_signal(signal.SIGINT))"
    )
    before = kernel.value("dict(os.environ)")
    run = kernel.run("%%cpuprofile -o p --threads 1\nx = 1\n42", check=False)
    assert run.reply["ename"] == "KeyboardInterrupt"
    assert "interrupted outside your code" in run.stderr
    assert "nbcpu/" not in run.traceback
    expected = ([], 0, "interrupted") if stage == "start" else (["42"], 1, "ok")
    assert (run.results, kernel.value("x"), kernel.value("p.summary.outcome")) == expected
    assert kernel.value("dict(os.environ)") == before


@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_of_ours(kernel, stage):
    kernel.run(f"{SABOTAGE}\ndef fail(): raise RuntimeError('out of luck')\nsabotage(*{STAGES[stage]}, fail)")
    run = kernel.run("%%cpuprofile\nx = 1\n42")
    assert (run.results, kernel.value("x")) == (["42"], 1)
    assert re.fullmatch(r"nbcpu: .*: out of luck\n", run.stderr)


@contextlib.contextmanager
def no_room_for_files(kernel):
    kernel.run("import resource\nlimits = resource.getrlimit(resource.RLIMIT_FSIZE)")
    kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))")
    try:
        yield
    finally:
        kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, limits)")


def test_the_disk_is_full_when_saving(kernel, tmp_path):
    assert_profiles(kernel)  # so that the sampler does not inherit the limit
    (tmp_path / "p.nbcpu").write_text("older")
    with no_room_for_files(kernel):
        run = kernel.run("%%cpuprofile -o p --save p.nbcpu\n42")
    assert (run.results, len(run.displays)) == (["42"], 2)
    assert "was not saved" in run.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"p.nbcpu": "older"}


def test_the_disk_is_full_when_copying(kernel):
    kernel.run("data = bytes(1_000_000)")
    with no_room_for_files(kernel):
        run = kernel.run("%%cpuprofile --fresh\nlen(data)", check=False)
    assert (run.reply["ename"], run.traceback) == ("UsageError", "")
    assert "copy" in run.stderr


@pytest.mark.parametrize("magic", ["%%cpuprofile --fresh", "%%cputune --threads 1"])
def test_interrupt_during_a_run_in_a_new_process(kernel, tmp_path, magic):
    run = kernel.start(f"{magic}\nopen(f'pid-{{os.getpid()}}', 'w').close()\ntime.sleep(100)")
    started = kernel.until(lambda: next(tmp_path.glob("pid-*"), None))
    process = psutil.Process(int(started.name.removeprefix("pid-")))
    kernel.interrupt()
    assert kernel.finish(run, timeout=30).reply["ename"] == "KeyboardInterrupt"
    assert "nbcpu/" not in run.traceback
    kernel.until(lambda: is_gone(process), timeout=10)


@pytest.mark.parametrize("during", ["a profile", "a re-run"])
@pytest.mark.parametrize("ending", ["kill", "restart"])
def test_nothing_outlives_the_kernel(tmp_path, ending, during):
    (temporary := tmp_path / "tmp").mkdir()
    with Kernel({"TMPDIR": str(temporary)}, cwd=tmp_path) as kernel:
        kernel.run("import os, time\ndata = bytes(1000)\n%cpuprofile pass")
        flags = "--fresh" if during == "a re-run" else ""
        run = kernel.start(f"%%cpuprofile {flags}\nprint(len(data), os.getpid(), flush=True)\ntime.sleep(100)")
        kernel.until(lambda: run.stdout.endswith("\n"))
        ours = []
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("TMPDIR") == str(temporary):
                ours.append(process)
        assert {kernel.pid, int(run.stdout.split()[1])} < {process.pid for process in ours}
        if ending == "kill":
            psutil.Process(kernel.pid).kill()
        else:
            kernel.manager.restart_kernel()
        kernel.until(lambda: all(map(is_gone, ours)), timeout=20)
    assert [path for path in tmp_path.rglob("*") if path != temporary] == []


UNRULY = {
    "forks": "if (child := os.fork()) == 0: os._exit(0)\nos.waitpid(child, 0)",
    "uses a pool of processes": "import multiprocessing\nwith multiprocessing.Pool(2) as pool: pool.map(abs, range(9))",
    "starts thousands of threads": "import threading\nfor _ in range(3000): threading.Thread(target=int).start()",
    "starts thousands of processes": "for _ in range(2000): os.waitpid(os.posix_spawnp('true', ['true'], {}), 0)",
    "changes directory": "os.chdir('/')",
    "removes its directory": "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
    "waits for all its children": "try:\n    while True: os.wait()\nexcept ChildProcessError: pass",
    "clears the namespace": "%reset -f\nimport time",
}


@pytest.mark.parametrize("cell", UNRULY.values(), ids=UNRULY)
def test_an_unruly_cell(kernel, tmp_path, cell):
    run = kernel.run(f"%%cpuprofile -o p\n{cell}\n42")
    assert (run.results, len(run.displays)) == (["42"], 2)
    assert "nbcpu" not in run.stderr
    assert kernel.value("[p.summary.outcome, p.summary.cpu_s is not None]") == ["ok", True]
    kernel.run(f"__import__('os').chdir({str(tmp_path)!r})")


def test_a_child_that_runs_past_the_magic_leaves_the_recording_alone(kernel):
    leave = "if child == 0: os._exit(7 if 'p' not in globals() else 1)"
    run = kernel.run(
        f"%cpuprofile -o p child = os.fork(); time.sleep(0.3 * bool(child))\n{leave}\nos.waitpid(child, 0)[1] >> 8"
    )
    assert run.results == ["7"]
    assert kernel.value("p.summary.samples") > 0


def test_the_cell_replaces_its_streams(kernel):
    kernel.run("import io\nstreams = sys.stdout, sys.stderr")
    run = kernel.run("%%cpuprofile --save p.nbcpu\nsys.stdout = sys.stderr = mine = io.StringIO()\nprint('mine')\n42")
    kept = kernel.value("[sys.stdout is mine, mine.getvalue()]")
    kernel.run("sys.stdout, sys.stderr = streams")
    assert (run.results, len(run.displays), kept) == (["42"], 2, [True, "mine\n"])
    assert "saved the profile" in run.stdout


def test_the_cell_keeps_its_own_handler_of_interrupt(own_kernel):
    own_kernel.run("import signal\ndef mine(*_): pass")
    run = own_kernel.run(
        "%cpuprofile --quiet signal.signal(signal.SIGINT, mine)\nsignal.getsignal(signal.SIGINT) is mine"
    )
    assert run.results == ["True"]


def test_reloading_and_unloading(own_kernel):
    kernel = own_kernel
    hooks = "[len(get_ipython().input_transformers_post), len(get_ipython().events.callbacks['pre_run_cell'])]"
    kernel.run("%unload_ext nbcpu")
    bare = kernel.value(hooks)
    assert kernel.run("%%cpuprofile\npass", check=False).reply["ename"] == "UsageError"
    for command in ("%load_ext nbcpu", "%reload_ext nbcpu", "%reload_ext nbcpu"):
        kernel.run(command)
        assert_profiles(kernel)
    assert kernel.run("%%cpuprofile\n%reload_ext nbcpu\n42").results == ["42"]
    assert kernel.run("%%cpuprofile\n%unload_ext nbcpu\n42").results == ["42"]
    assert (kernel.value(hooks), kernel.value(HELPERS), kernel.widgets) == (bare, [], {})
    kernel.run("%load_ext nbcpu")
    assert_profiles(kernel)


def test_hostile_text_stays_text(kernel, tmp_path):
    cell = f"""import threading
thread = threading.Thread(target=lambda: [sum(range(10**7)), done.wait()], name={HOSTILE!a}); done = threading.Event()
thread.start(); time.sleep(0.5)  # {HOSTILE[:-2]}
print({HOSTILE[:-1]!a} * (os.getpid() != {kernel.pid}), end='')"""
    name = HOSTILE[:-2].replace("/", "").replace('"', "")
    run = kernel.run(f'%%cpuprofile --save "{name}.html"\n{cell}')
    threads = kernel.run("%threads\ndone.set()")
    view = kernel.view(run)
    view.click("Re-run")
    view.wait_for("Output")
    kernel.until(lambda: view.find("Re-run"))
    assert run.stderr == ""
    pages = [
        view.html,
        kernel.view(threads).html,
        run.displays[-1]["text/html"],
        (tmp_path / f"{name}.html").read_text(),
    ]
    for page in pages:
        assert "onerror" in page
        assert "<img src=x" not in page
    for text in (*pages, run.stdout, run.displays[-1]["text/plain"], threads.displays[-1]["text/plain"]):
        assert not re.search("[\x1b\x07\udcff]", text)


def test_500_profiles_leave_the_kernel_as_it_was(own_kernel):
    kernel = own_kernel
    process = psutil.Process(kernel.pid)

    def after(count):
        for _ in range(count):
            kernel.run("%%cpuprofile\npass")
        return process.num_threads(), process.num_fds(), len(kernel.widgets), process.memory_info().rss

    first, early, late = after(1), after(249), after(250)
    assert late[0] <= first[0]
    assert late[1] <= first[1]
    assert late[2] == early[2]
    assert late[3] - early[3] < 5_000_000  # a view that stayed would be some 300 kB, so 250 of them 75 MB
