"""Where perf is refused: which threads the sampler stops, and that the workload does not notice."""

import platform

import pytest

from tests.no_perf import WITHOUT_PERF
from tests.scripts import compile_library, evaluate

pytestmark = [pytest.mark.live, pytest.mark.skipif(platform.machine() != "x86_64", reason="stops need x86-64")]

TEAM = "void step(void) {\n#pragma omp parallel num_threads(2)\nfor (volatile int i = 0; i < 1000; i++);\n}"
# The worker spins without end, so it gives up its CPU only for a stop.
PRELUDE = """
import ctypes, multiprocessing
from pathlib import Path
START = "import ctypes, os; ctypes.CDLL(os.environ['TEAM']).step()"
def stops(pid):
    worker = max(map(int, os.listdir(f"/proc/{pid}/task")))
    return int(Path(f"/proc/{pid}/task/{worker}/status").read_text().split("\\nvoluntary_ctxt_switches:")[1].split()[0])
def are_stopped(pid, patience_s):
    before, end = stops(pid), time.time() + patience_s
    while stops(pid) < before + 3 and time.time() < end:
        time.sleep(0.01)
    return stops(pid) >= before + 3
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    team = compile_library(tmp_path_factory.mktemp("team"), "libteam.so", TEAM, "-fopenmp")
    env = {"TEAM": team, "OMP_WAIT_POLICY": "ACTIVE", "NBCPU_SOURCES": "perf"}
    return lambda code: evaluate(PRELUDE + code, env, WITHOUT_PERF)


def test_workers_are_stopped_but_not_under_procfs_or_attach(run):
    code = """
from nbcpu.api.profiling import attach
exec(START)
with nbcpu.profile():
    result = [are_stopped(os.getpid(), 20)]
os.environ["NBCPU_SOURCES"] = "procfs"
with nbcpu.profile():
    result.append(are_stopped(os.getpid(), 0.5))
del os.environ["NBCPU_SOURCES"]
with subprocess.Popen([sys.executable, "-c", START + "; print(flush=True); input()"], stdin=-1, stdout=-1) as child:
    child.stdout.readline()
    before, end = stops(child.pid), time.time() + 0.5
    attach(child.pid, 0.01, lambda: time.time() > end)
    result.append(stops(child.pid) >= before + 3)
    child.kill()
"""
    assert run(code) == [True, False, False]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_workers_of_a_child_are_stopped(run, method):
    code = f"""
with nbcpu.profile(), multiprocessing.get_context({method!r}).Pool(1) as pool:
    pool.apply(exec, (START, {{}}))
    result = are_stopped(pool.apply(os.getpid), 20)
"""
    assert run(code)


def test_pythons_threads_lose_no_call_while_samplers_are_killed(run):
    code = """
import random, select
from nbcpu.system.helpers import helper_pids
exec(START)
libc, poller, data, result = ctypes.CDLL(None), select.epoll(), bytes(2_000_000), set()
reader, zeros = subprocess.Popen("cat >/dev/null", shell=True, stdin=-1), os.open("/dev/zero", os.O_RDONLY)
for _ in range(6):
    with nbcpu.profile(interval_ms=1):
        end = time.time() + random.uniform(0.1, 0.3)
        while time.time() < end:
            result.add(os.write(reader.stdin.fileno(), data) - len(os.read(zeros, len(data))))
            result.add(libc.epoll_wait(poller.fileno(), ctypes.create_string_buffer(16), 1, 1))
        os.kill(*helper_pids(), 9)
    exec(START)  # which needs the worker
result = list(result)
"""
    assert run(code) == [0]
