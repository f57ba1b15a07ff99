"""Real faults on a local Dask cluster, with perf closed as most users have it, and the notebook."""

import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from notebooks.run import execute
from tests.kernel import without_thread_variables
from tests.scripts import labels

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parents[2]

FAULTS = """
import json, os, nbcpu
from distributed import Client, LocalCluster
from nbcpu.diagnosis.engine_fixes import recipe

def multiply(times, _=None):
    import numpy
    matrix = numpy.ones((900, 900))
    for _ in range(times):
        matrix @ matrix

def profiles(**works):
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        client.run(multiply, 1)
        for name, work in works.items():
            with nbcpu.profile(cluster=client) as profile:
                client.gather(work(client))
            found[name] = profile.to_dict()

if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    found = {}
    many = lambda client: client.map(multiply, [6] * 6, range(6))
    tiny = lambda client: client.map(abs, range(1000))
    profiles(one=lambda client: client.submit(multiply, 40), many=many, tiny=tiny)
    exec(recipe("Dask", 2))
    profiles(crowded=many)
    print(json.dumps(found))
"""


def test_pools_that_are_too_small_or_too_large_and_tasks_that_are_too_brief(tmp_path):
    (script := tmp_path / "faults.py").write_text(FAULTS)
    command = [sys.executable, ROOT / "tests/no_perf.py", sys.executable, script]
    done = subprocess.run(command, env=without_thread_variables(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert {name: labels(profile) for name, profile in found.items()} == {
        "one": ["single-core/pool-size"],
        "many": [],
        "tiny": ["scheduler-bound"],
        "crowded": ["oversubscription"],
    }
    assert found["one"]["findings"][0]["evidence"]["function"] == "multiply"
    assert found["crowded"]["settings"]["threads"] == 2


def test_the_notebook_finds_its_fault_and_gains_by_the_fix():
    notebook = nbformat.read(ROOT / "notebooks/6-dask-cluster.ipynb", as_version=4)
    notebook.cells = [cell for cell in notebook.cells if not cell.source.startswith("%%cputune")]
    execute(notebook, "print(__import__('json').dumps([threads.to_dict(), processes.to_dict()]))")
    threads, processes = json.loads("".join(output.text for output in notebook.cells[-1].outputs))
    assert (labels(threads), labels(processes)) == (["gil-bound"], [])
    assert threads["findings"][0]["evidence"]["function"] == "longest_chain"
    assert threads["summary"]["wall_s"] > 1.25 * processes["summary"]["wall_s"]
