"""Where the system holds no guard, Python's own calls are still stopped, nothing is removed, and the user is told."""

import sys

import pytest

from nbcpu.experiments.inputs.names import cell_names
from nbcpu.experiments.inputs.writing import copy_inputs
from nbcpu.experiments.trials.guard.risks import visible_risk
from tests.experiments.elsewhere import like
from tests.experiments.notebook import Notebook, contents
from tests.experiments.test_guard import SETUP, assert_stopped, plant

# As gVisor answers: the call exists, but not with a listener.
REFUSE_SECCOMP = """
import ctypes, os, struct, sys
seccomp = 317 if os.uname().machine == 'x86_64' else 277
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, seccomp), (6, 0, 0, 0x50016), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert not prctl(38, 1, 0, 0, 0) and not prctl(22, 2, struct.pack('HP', len(rules), ctypes.addressof(code)), 0, 0)
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture(scope="module")
def kernel():
    with Notebook(prefix=[sys.executable, "-c", REFUSE_SECCOMP]) as kernel:
        kernel.run(SETUP)
        yield kernel


@pytest.fixture
def files(kernel, tmp_path):
    kernel.run(f"os.chdir({str(tmp_path)!r})")
    return plant(tmp_path)


@pytest.mark.live
@pytest.mark.parametrize(
    "cell",
    [
        "open('latest', 'a')",
        "os.open('model.pt', os.O_WRONLY, dir_fd=os.open('runs', os.O_RDONLY))",
        "os.link(path, 'hard')",
        "os.chmod(path, 0)",
        "os.rename('runs', 'moved')",
        "shutil.rmtree('runs', ignore_errors=True)",
        "try: open(path, 'w')\nexcept BaseException: pass",
        "os.wait() if os.fork() else open(path, 'w')",
        "import polars\npolars.DataFrame({'a': [1]}).write_parquet(path)",
    ],
)
def test_what_python_can_see_is_stopped(kernel, files, tmp_path, cell):
    assert_stopped(kernel.rerun(cell), f"{tmp_path}/runs")
    assert contents(tmp_path) == files


@pytest.mark.live
def test_it_warns_first_and_removes_nothing(kernel, files, tmp_path):
    answer = kernel.rerun("os.makedirs('out', exist_ok=True)\nopen('out/log', 'a').write('.')")
    ((notice, warns),) = answer.said
    assert warns and "only partly guarded" in notice
    result = kernel.assert_tunes()
    assert f"The runs created {tmp_path}/out. On this system nbcpu removes nothing." in result.notices
    assert len((tmp_path / "out/log").read_text()) > 4
    (tmp_path / "out/log").write_text("mine")
    assert_stopped(kernel.rerun(), "out/log")


@pytest.mark.live
def test_a_cell_that_starts_a_program_runs_only_with_consent(kernel, files, tmp_path):
    for answer in (kernel.rerun("!touch new"), kernel.tune()):
        assert (answer.error, "--allow-writes" in answer.message) == ("UnguardedError", True)
    assert contents(tmp_path) == files
    kernel.copy("!touch new\nopen(path, 'w')", accept_risk=True)
    assert_stopped(kernel.rerun(), "model.pt")
    assert (tmp_path / "new").exists()


@pytest.mark.live
def test_without_proc_a_file_named_by_its_folders_descriptor_is_guarded(tmp_path_factory, tmp_path):
    files = plant(tmp_path)
    with Notebook(like("macos", tmp_path_factory), cwd=tmp_path) as kernel:
        assert_stopped(
            kernel.rerun("import os\nos.remove('model.pt', dir_fd=os.open('runs', os.O_RDONLY))"), "model.pt"
        )
    assert contents(tmp_path) == files


PROGRAM, DATABASE = "starts other programs", "opens a database"


@pytest.mark.parametrize(
    ("earlier", "cell", "risk"),
    [
        ("", "get_ipython().system('ls')", PROGRAM),
        ("", "get_ipython().run_cell_magic('time', '', 'x = 1\\n!tar xf a')", PROGRAM),
        ("", "get_ipython().run_cell_magic('bash', '', 'true')", PROGRAM),
        ("import os as o", "o.system('ls')", PROGRAM),
        ("from subprocess import run as go", "go(['ls'])", PROGRAM),
        ("import subprocess\ndef convert(): subprocess.call('ls')", "convert()", PROGRAM),
        ("", "from concurrent.futures import ProcessPoolExecutor", PROGRAM),
        ("from sqlite3 import connect", "connect('a.db')", DATABASE),
        ("frame = None", "frame.to_sql('t', 'sqlite:///a.db')", DATABASE),
        ("import platform, subprocess, sqlite3", "platform.system()", None),
        ("import os", "os.listdir('.'); print('subprocess')", None),
        ("", "get_ipython().run_cell_magic('time', '', 'assert 1 != 2')", None),
    ],
)
def test_programs_and_databases_are_seen_under_any_name(earlier, cell, risk):
    namespace = {"__name__": "__main__"}
    exec(earlier, namespace)
    inputs = copy_inputs(cell_names(cell), namespace)
    inputs.file.close()
    assert visible_risk(inputs.words) == risk
