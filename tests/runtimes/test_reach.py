"""Whether a thread count reached the busy pools, on built profiles."""

from dataclasses import replace

import pytest

from nbcpu.model.settings import Settings
from nbcpu.model.threads import Pool, Thread
from nbcpu.runtimes.foreign import started_pools
from nbcpu.runtimes.reach import not_reached, with_size_in_force
from tests import built


def thread(tid, owner, work_s, spin_s=0.0, name="python"):
    return Thread("node", 100, tid, name, owner, work_s + spin_s, work_s + spin_s, 0.0, spin_s)


def run(owner, works_s, size="not listed", spin_s=0.0):
    """OpenBLAS is set to one thread, and another pool's workers did this."""
    threads = (thread(100, "main", 1.0), *(thread(101 + n, owner, s, spin_s) for n, s in enumerate(works_s)))
    pools = [Pool("node", 100, "openblas", "openblas", threads=1)]
    pools += [Pool("node", 100, owner, owner, threads=size)] if size != "not listed" else []
    record = built.with_summary(built.profile(), cpu_s=sum(each.cpu_s for each in threads))
    return replace(record, threads=threads, pools=tuple(pools), settings=Settings(threads=1))


@pytest.mark.parametrize(
    ("record", "in_force", "words"),
    [
        (run("duckdb", [1.0, 0.01, 0.01], None), None, ["DuckDB, which worked with 2 or more", "SET threads = 1"]),
        (run("onnxruntime", [1.0] * 127, None), None, ["128 or more", "intra_op_num_threads = 1"]),
        (run("polars", [1.0] * 128, 64), 64, ["Polars, which had 64", "POLARS_MAX_THREADS=1"]),
        (run("libmystery", [1.0, 1.0]), None, ["libmystery, which worked with 2 or more", "no setting"]),
    ],
)
def test_a_busy_pool_of_another_size_is_said_and_never_recorded_as_set(record, in_force, words):
    (notice,) = not_reached(record, 1)
    assert [text for text in words if text not in notice] == []
    assert with_size_in_force(record).settings.threads == in_force


@pytest.mark.parametrize(
    "record",
    [
        run("polars", [0.001] * 64, 64),  # idle
        run("polars", [1.0, 1.0], 1),  # one worker and one executor
        run("openblas", [0.0], spin_s=0.13),  # still spinning from before the change
        run("libgrpc", [1.0]),  # one background thread
    ],
)
def test_look_alikes_get_no_notice(record):
    assert not_reached(record, 1) == []
    assert with_size_in_force(record).settings.threads == 1


def test_another_process_s_polars_is_sized_by_its_workers_alone():
    names = ["polars-0", "polars-1", "polars-ooc-clea", "async-executor-"]
    threads = [thread(101 + n, "polars", 1.0, name=name) for n, name in enumerate(names)]
    (obeyed,), (counted,) = (started_pools(threads, {"POLARS_MAX_THREADS": value}) for value in "28")
    assert (obeyed.library, obeyed.threads, obeyed.size_source.variable) == ("polars", 2, "POLARS_MAX_THREADS")
    assert (counted.threads, counted.size_source.variable) == (2, None)
