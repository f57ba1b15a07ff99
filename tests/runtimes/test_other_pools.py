"""The real pools that threadpoolctl does not see, and a live change of the wait policy."""

import pytest

from tests.scripts import compile_library, evaluate, library

pytestmark = pytest.mark.live

SIZES = "\nsizes = lambda name: [pool.threads for pool in nbcpu.threads().pools if pool.library == name]\n"
SET = f"from nbcpu.api.threads import set_threads, reset_threads{SIZES}"


def test_duckdb_is_sized_by_connection_and_keeps_an_unfetched_result():
    code = """
import duckdb
count = lambda: len(os.listdir('/proc/self/task'))
before = count()
result = [sizes('duckdb'), count() - before, [line for line in set_threads(1).changes if 'duckdb' in line]]
one, other, closed = duckdb.connect(config={'threads': 3}), duckdb.connect(config={'threads': 4}), duckdb.connect()
alias = one
closed.close()
one.execute('SELECT 42')
result += [sizes('duckdb'), set_threads(2) and sizes('duckdb')]
del one
result += [reset_threads() and sizes('duckdb'), alias.fetchall()]"""
    unopened, started, (said,), *sizes, fetched = evaluate(SET + code)
    assert (unopened, started, fetched) == ([None], 0, [[42]])
    assert "Could not set duckdb" in said and "SET threads = 1" in said
    assert [sorted(each) for each in sizes] == [[3, 4], [2, 2], [3, 4]]


def test_looking_at_polars_does_not_start_its_pool():
    code = "import polars\nresult = [sizes('polars')]\npolars.Series(range(99999)).sort()\npolars.thread_pool_size()"
    code += "\nwhile sizes('polars') == [None]: time.sleep(0.1)\nresult.append(sizes('polars'))"
    assert evaluate(SIZES + code, {"POLARS_MAX_THREADS": "3"}) == [[None], [3]]


def test_xla_obeys_the_variable_that_a_re_run_sets():
    code = """
import jax.numpy
result = [sizes('xla')]
jax.numpy.ones(9).block_until_ready()
while sizes('xla') != [3]:  # each worker names itself
    time.sleep(0.1)
result.append(sorted({thread.owner for thread in nbcpu.threads().threads} - {'main', 'openblas'}))"""
    assert evaluate(SIZES + code, {"PJRT_NPROC": "3"}) == [[None], ["xla"]]


def test_an_unknown_library_s_threads_have_its_name_and_rayon_is_known_by_its_variable(tmp_path):
    source = """#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
static void *idle(void *unused) { for (;;) pause(); }
void start(void) { pthread_t id; for (int n = atoi(getenv("%s")); n; n--) pthread_create(&id, 0, idle, 0); }"""
    variables = {"librusty.so": "RAYON_NUM_THREADS", "libplain.so": "PLAIN_THREADS"}
    paths = [compile_library(tmp_path, name, source % variable) for name, variable in variables.items()]
    code = f"""
        import ctypes
        for path in {paths}:
            ctypes.CDLL(path).start()
        report = nbcpu.threads()
        pools = [(pool.library, pool.owner, pool.threads, pool.sources['threads']) for pool in report.pools]
        result = pools, sorted({{thread.owner for thread in report.threads}})
    """
    pools, owners = evaluate(code, dict.fromkeys(variables.values(), "3"))
    assert pools == [["rayon", "librusty", 3, "RAYON_NUM_THREADS=3"]]
    assert owners == ["libplain", "librusty", "main"]


@pytest.mark.parametrize("name", ["omp", "iomp5"])
def test_the_wait_policy_changes_live_where_there_is_a_call_and_is_put_back(name):
    code = f"""
import ctypes
gnu, kmp = ctypes.CDLL({library("gomp")!r}), ctypes.CDLL({library(name)!r})
kmp.kmp_set_blocktime(77)
state = lambda: [kmp.kmp_get_blocktime(), os.environ.get('KMP_BLOCKTIME')]
said = set_threads(wait='passive').changes
result = [said, state(), set_threads(wait='active') and state()[0] > 10**6, reset_threads() and state()]"""
    (done, left), *states = evaluate(SET + code)
    assert states == [[0, "0"], True, [77, None]]
    assert "passive for lib" in done and "libgomp" not in done and "Could not change the wait policy of libgomp" in left
