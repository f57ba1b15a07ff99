"""The limits that libraries are built with. The libraries are real; the 128 CPUs that they count are a stand-in."""

import pytest

from nbcpu.model.settings import Settings
from nbcpu.runtimes import sources
from nbcpu.runtimes.known.opencv import OpenCv
from nbcpu.runtimes.known.torch import Torch
from nbcpu.runtimes.variables import environment_for
from tests import built
from tests.scripts import compile_library, evaluate

MANY_CPUS = """
#include <string.h>
#include <unistd.h>
long __sysconf(int name);
long sysconf(int name) { return name == _SC_NPROCESSORS_CONF || name == _SC_NPROCESSORS_ONLN ? 128 : __sysconf(name); }
int sched_getaffinity(int pid, size_t size, void *mask) {
    memset(mask, 0, size);
    memset(mask, 0xff, size < 16 ? size : 16);
    return 0;
}
"""
SETUP = """
from nbcpu.api.threads import set_threads
from nbcpu.model.machine import Cpu, Machine
from nbcpu.runtimes import sources
sources.describe_machine = lambda: Machine("node", tuple(map(Cpu, range(128))), tuple(range(128)))
def pool(name):
    (found,) = (pool for pool in nbcpu.threads().pools if pool.library == name)
    return [found.threads, found.sources["threads"], [str(case.reason) for case in found.ignored]]
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    preload = compile_library(tmp_path_factory.mktemp("cpus"), "libcpus.so", MANY_CPUS)
    base = {"LD_PRELOAD": preload, "OPENBLAS_THREAD_TIMEOUT": "4"}
    return lambda code, **env: evaluate(SETUP + code, base | env)


@pytest.mark.live
@pytest.mark.parametrize(("env", "ignored"), [({}, []), ({"OPENBLAS_NUM_THREADS": "100"}, ["capped"])])
def test_openblas_at_its_limit_was_not_set_by_a_call(large, env, ignored):
    code = """
import numpy, threadpoolctl
result = [pool("openblas")]
threadpoolctl.threadpool_limits(5)
result += [pool("openblas")[1], set_threads(128).changes, pool("openblas")]
"""
    at_first, after_a_call, said, at_last = large(code, **env)
    assert at_first == [64, "default, the most that it allows", ignored]
    assert after_a_call.startswith("set by a call")
    assert "Could not set openblas: it stays at 64. It can have no more than 64." in said
    assert at_last == [64, "set through nbcpu", []]


@pytest.mark.live
def test_numexpr_gets_a_size_above_its_usual_maximum(large):
    pytest.importorskip("numexpr")
    code = "import numexpr; result = pool('numexpr')"
    refused = [1, "it refused 96 threads, as NUMEXPR_MAX_THREADS is 64", ["invalid"]]
    assert large(code, OMP_NUM_THREADS="96") == refused
    assert large(code, **environment_for(Settings(threads=96))) == [96, "NUMEXPR_NUM_THREADS=96", []]
    assert large(f"set_threads(96); {code}") == [96, "OMP_NUM_THREADS=96", []]
    said = large("import numexpr; result = set_threads(96).changes")
    assert "Could not set numexpr: it stays at 64. Start the process with NUMEXPR_MAX_THREADS=96." in said


@pytest.mark.parametrize(("kind", "source"), [(OpenCv, "default"), (Torch, "set by a call")])
def test_a_size_equal_to_the_quota_is_the_default_only_of_those_that_read_it(monkeypatch, kind, source):
    monkeypatch.setattr(sources, "describe_machine", lambda: built.machine(128, quota=5.5))
    assert kind.__new__(kind).explain_size(5)[0].text == source
