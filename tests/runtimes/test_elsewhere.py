"""Pools with psutil alone, and without what macOS and Windows lack."""

import importlib.util

import pytest

from tests.experiments.elsewhere import like
from tests.scripts import CPUS, evaluate

pytestmark = pytest.mark.live


def test_pools_and_affinity_are_set_and_restored(tmp_path_factory):
    code = f"""
        import numpy, psutil
        from nbcpu.api.threads import reset_threads, set_threads
        def state(report):
            return [[pool.threads for pool in report.pools], psutil.Process().cpu_affinity()]
        changed = set_threads(1, "{CPUS[0]}")
        result = [changed.changes[-1], state(changed), state(reset_threads())]
    """
    said, changed, restored = evaluate(code, like("windows", tmp_path_factory))
    assert said == f"Set the affinity of the process to CPU {CPUS[0]}."
    assert (changed, restored) == ([[1], CPUS[:1]], [[len(CPUS)], CPUS])


@pytest.mark.skipif(not importlib.util.find_spec("polars"), reason="needs polars")
def test_a_pool_that_cannot_be_seen_is_not_called_unstarted(tmp_path_factory):
    code = "import polars; polars.thread_pool_size(); result = nbcpu.threads().pools[-1].sources['threads']"
    assert evaluate(code, like("macos", tmp_path_factory)).startswith("unknown")
