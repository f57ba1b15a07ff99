"""Re-runs and tuning with psutil alone, and without what macOS and Windows lack."""

import json
import subprocess

import pytest

from nbcpu.experiments.kernelspec import install_kernel
from nbcpu.model.tuning import Recipe
from tests.experiments.elsewhere import like
from tests.experiments.notebook import eventually, marked_processes
from tests.scripts import CPUS, evaluate

pytestmark = pytest.mark.live

RERUN = """
from nbcpu.api.rerun import CellCopy, RerunError
from nbcpu.model.settings import Settings

def rerun(cell, **settings):
    output, copy = [], CellCopy(cell, cell, globals())
    try:
        profile = copy.run(Settings(**settings), on_output=lambda _, text: output.append(text))
        return dict(profile.to_dict(), output="".join(output))
    except RerunError as error:
        return type(error).__name__
    finally:
        copy.close()
"""


@pytest.mark.parametrize("system", ["macos", "windows"])
def test_a_re_run_gets_its_inputs_and_settings_and_leaves_nothing(system, tmp_path_factory, tmp_path):
    code = f"""
import numpy
data = numpy.arange(10**6)
result = rerun("burn(0.1); print(data.sum())", threads=1, wait="passive", affinity="{CPUS[0]}")
"""
    result = evaluate(RERUN + code, like(system, tmp_path_factory) | {"NBCPU_TEST_MARK": str(tmp_path)})
    assert (result["output"], result["sources"]) == ("499999500000\n", "psutil")
    assert 0.08 <= result["summary"]["cpu_s"] < 0.5
    in_force = [result["settings"][name] for name in ("threads", "wait", "affinity")]
    assert in_force == [1, "passive", None if system == "macos" else str(CPUS[0])]
    assert any("this system has none" in notice for notice in result["notices"]) == (system == "macos")
    assert eventually(lambda: not marked_processes(str(tmp_path)))


@pytest.mark.cpu
def test_a_function_is_tuned_and_the_missing_cpu_time_is_admitted(tmp_path_factory):
    code = "result = nbcpu.tune(lambda delay=0.1: time.sleep(delay), params={'delay': [0.01]}, budget=2).to_dict()"
    result = evaluate(code, like("windows", tmp_path_factory))
    assert (result["improved"], result["recipe"]["params"]) == (True, {"delay": 0.01})
    assert any("keeps no CPU time" in notice for notice in result["notices"])


@pytest.mark.parametrize(("system", "left"), [("macos", CPUS), ("windows", CPUS[:1])])
def test_a_recipe_with_an_affinity_runs(system, left, tmp_path_factory):
    code = f"""
        from nbcpu.api.rerun import lines_for
        from nbcpu.model.settings import Settings
        exec(lines_for(Settings(affinity="{CPUS[0]}")).code)
        result = sorted(__import__("posix").sched_getaffinity(0))
    """
    assert evaluate(code, like(system, tmp_path_factory)) == left


def test_an_installed_kernel_unsets_variables_without_exec(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    install_kernel(Recipe({"OMP_PLACES": None}), "tuned")
    argv = json.loads((tmp_path / "kernels/tuned/kernel.json").read_text())["argv"]
    (tmp_path / "ipykernel_launcher.py").write_text("import os, sys; print(os.getenv('OMP_PLACES'), *sys.argv[1:])")
    env = like("windows", tmp_path_factory) | {"OMP_PLACES": "cores"}
    assert subprocess.check_output(argv, cwd=tmp_path, env=env, text=True) == "None -f {connection_file}\n"
