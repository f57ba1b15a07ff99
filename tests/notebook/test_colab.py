"""The magics and the widgets beside Colab's old IPython, ipykernel and ipywidgets. `make test` builds that Python."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.kernel import Kernel
from tests.notebook.jupyter import expect_dead, expect_plots, press, serve
from tests.notebook.test_live_view import attended, frames, shown
from tests.notebook.test_watch import PLANT
from tests.notebook.test_widgets import SLOW_COPY, copy_pid, profiled

PYTHON = os.path.abspath(python) if (python := os.environ.get("NBCPU_TEST_COLAB_PYTHON")) else None

pytestmark = [pytest.mark.live, pytest.mark.skipif(not PYTHON, reason="NBCPU_TEST_COLAB_PYTHON is not set")]


@pytest.fixture(autouse=True)
def this_nbcpu(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))


def test_the_magics_await_fail_and_rerun(tmp_path):
    with Kernel(cwd=tmp_path, python=PYTHON) as kernel:
        kernel.run("import asyncio, IPython, ipykernel, ipywidgets")
        versions = kernel.value("[module.version_info[:2] for module in (IPython, ipykernel, ipywidgets)]")
        assert versions == [[7, 34], [6, 17], [7, 7]]
        awaited = kernel.run("%%cpuprofile\nx = await asyncio.sleep(0.1, 41)\nx + 1")
        assert (awaited.results, awaited.stderr, "wall time" in kernel.view(awaited).html) == (["42"], "", True)
        assert kernel.run("%%cpuprofile --quiet\nx;").results == []
        failed = [kernel.run(f"{magic}(lambda: 1 / 0)()", check=False) for magic in ("%%cpuprofile\n", "")]
        profiled, plain = (re.sub(r"\d+\.py in .*", "", run.traceback) for run in failed)
        assert (profiled, failed[0].reply["ename"]) == (plain, "ZeroDivisionError")
        assert kernel.run("%%cpuprofile --fresh --quiet\n!echo {x}").stdout.split() == ["41"]


def test_cancel_passes_a_waiting_cell_and_panels_follow_the_kernel(tmp_path):
    with Kernel(cwd=tmp_path, python=PYTHON) as kernel:
        kernel.run("import os, time, numpy")
        view = profiled(kernel, SLOW_COPY)
        view.click("Re-run")
        copy_pid(kernel, tmp_path)
        run = kernel.start("%threads 1 --quiet")
        kernel.until(lambda: "waits for a re-run" in run.stderr)
        view.click("Cancel")
        assert kernel.finish(run).status == "ok"
        view.wait_for("Cancelled.")
        kernel.until(lambda: view.state("Threads")["value"] == 1)


def test_the_widgets_work_in_the_classic_notebook(tmp_path):
    size = "print('size', threadpoolctl.threadpool_info()[0]['num_threads'])"
    set_up = "%load_ext nbcpu\nimport time, numpy, threadpoolctl\na = numpy.ones((300, 300))"
    cells = [set_up, "%%cpuprofile\na @ a\ntime.sleep(0.2)", size]
    with serve(tmp_path, classic=PYTHON) as server, server.open(cells, front_end="classic") as notebook:
        notebook.run(0)
        cell = notebook.run(1)
        expect_plots(cell)
        expect(cell.locator("[class^=nbcpu-still]")).to_be_hidden()
        cell.locator(".ui-slider-handle").press("Home")
        cell.get_by_label("Wait policy").select_option("passive")
        press(cell, "Re-run")
        expect(cell.get_by_role("row", name=re.compile("^Run 1 "))).to_contain_text("1 thread,")
        cell.get_by_role("button", name="Baseline").click()
        expect(cell).to_contain_text("Showing Baseline")
        cell.locator(".ui-slider-handle").press("Home")
        press(cell, "Apply")
        expect(cell).to_contain_text("Set to 1 thread")
        expect(notebook.run(2)).to_contain_text("size 1")
        assert (notebook.errors, notebook.outside) == ([], [])
        expect(cell.locator("[class^=nbcpu-still]")).to_contain_text("Run 1")
        notebook.page.evaluate("new Promise((done) => Jupyter.notebook.session.delete(() => done()))")
        expect_dead(cell)


def test_the_live_view_and_cpuwatch(tmp_path):
    with Kernel(cwd=tmp_path, python=PYTHON) as kernel:
        kernel.run(f"import asyncio, time\n{PLANT}\n%cpuwatch on -o kept\nplanted[:] = finding('a'), finding('b')")
        run = attended(kernel, "%%cpuprofile\nwhile True: time.sleep(0.05)")
        shown(kernel, run, "cores in use")
        kernel.interrupt()
        assert frames(kernel.finish(run))[-1] == ""
        assert "Planted a" in kernel.run("await asyncio.to_thread(long)").stderr
        assert "Planted b" in kernel.run("x = 1\nlong()").stderr
        assert kernel.value("max(kept[-1].lines, key=lambda line: line.wall_s).line") == 2
        kernel.run("%unload_ext nbcpu")
        assert "CellWatch" not in kernel.value("repr(get_ipython().events.callbacks)")
