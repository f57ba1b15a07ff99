"""A cell behaves under the magic as it does without it."""

import re
import time

import pytest

pytestmark = pytest.mark.live

CELLS = {
    "variables and prints": "x = [n * n for n in range(3)]\nprint(x)\nprint('e', file=sys.stderr)",
    "last value": "x = 2\nx * 21",
    "no value from inside a block": "for x in range(2):\n    x",
    "semicolon": "x = 1\nx;",
    "semicolon before a comment": "x = 1\nx;  # hush",
    "only a comment": "# nothing",
    "indented": "    x = 3\n    x",
    "braces and dollars": "x = '{sys} $sys $$ {{}}'\nx",
    "shell commands": "x = !echo one\n!echo {x[0]} $x",
    "line magics": "%env NBCPU_TEST=1\nx = %pwd",
    "a cell magic": "%%capture kept\nx = 5\nprint(x)",
    "a class and a closure": "class A:\n    def f(self): return y\ny = 4\nx = A().f(), A.__module__",
    "global": "x = 1\nglobal x\ndef f():\n    global x\n    x += 1\nf()",
    "await": "import asyncio\nx = await asyncio.sleep(0.01, 7)\nawait asyncio.sleep(0, x + 1)",
    "async for": "async def g():\n    yield 1\nasync for x in g():\n    print('é', x)",
    "a coroutine as the value": "async def f(): pass\nc = f()\nx = type(c).__name__\nc.close()",
    "error": "x = 1\ndef f():\n    return 1 / 0\nf()\nx = 2",
    "chained error": "try:\n    {}['k']\nexcept KeyError as e:\n    raise ValueError('v') from e",
    "error after await": "import asyncio\nawait asyncio.sleep(0)\nx = 1\n1 / 0",
    "StopIteration": "next(iter(()))",
    "exit": "x = 1\nsys.exit(3)",
    "syntax error": "x = 1\nx = (",
    "indentation error": "x = 1\n  x = 2",
    "syntax error at run time": "x = 1\neval('(')",
    "unknown magic": "x = 1\n%nosuchmagic",
    "no exception is being handled": "x = repr(sys.exc_info())",
    "the handler of Interrupt": "import signal\nx = repr(signal.getsignal(signal.SIGINT))",
}


def observe(kernel, code):
    kernel.run("x = None")
    run = kernel.run(code, check=False)
    return {
        "succeeded": kernel.run("get_ipython().last_execution_succeeded").results,
        "reply": [run.reply.get(key) for key in ("status", "ename")],
        "stdout": run.stdout,
        "stderr": "" if "To exit" in run.stderr else run.stderr,
        "results": run.results,
        "out": kernel.value(f"repr(Out.get({run.reply['execution_count']}))"),
        "displays": run.displays,
        "traceback": re.sub(r"In\[\d+\]", "In", run.traceback),
        "x": kernel.value("x"),
    }


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_the_cell_behaves_as_without_the_magic(kernel, cell):
    assert observe(kernel, f"%%cpuprofile --quiet\n{cell}") == observe(kernel, cell)


@pytest.mark.parametrize("mode", ["all", "none", "last", "last_expr_or_assign"])
@pytest.mark.parametrize("cell", ["1\n2\nx = 3", "1\nfor x in range(2): x", "1\n2;"])
def test_the_shells_choice_of_values_to_show_holds(kernel, mode, cell):
    kernel.run(f"get_ipython().ast_node_interactivity = {mode!r}")
    try:
        assert observe(kernel, f"%%cpuprofile --quiet\n{cell}") == observe(kernel, cell)
    finally:
        kernel.run("get_ipython().ast_node_interactivity = 'last_expr'")


def test_the_value_is_shown_once_and_before_the_profile(kernel):
    run = kernel.run("%%cpuprofile\n6 * 7")
    assert run.results == ["42"]
    assert run.outputs[0][0] == "execute_result"
    assert run.displays
    assert kernel.value("_") == 42


@pytest.mark.parametrize(("ending", "name"), [("1 / 0", "ZeroDivisionError"), ("sys.exit(1)", "SystemExit")])
def test_an_error_leaves_the_traceback_and_the_profile(kernel, ending, name):
    run = kernel.run(f"%%cpuprofile -o p\ntime.sleep(0.05)\n{ending}", check=False)
    assert (run.status, run.reply["ename"], run.outputs[0][0]) == ("error", name, "error")
    assert run.displays
    assert kernel.value("[p.summary.outcome, p.summary.wall_s >= 0.05]") == ["error", True]


@pytest.mark.parametrize("wait", ["time.sleep(60)", "await asyncio.sleep(60)"])
def test_interrupt_leaves_the_traceback_and_the_profile(kernel, wait):
    run = kernel.start(f"%%cpuprofile -o p\nimport asyncio\nprint('now', flush=True); {wait}")
    kernel.until(lambda: run.stdout)
    time.sleep(0.3)  # until the event loop sleeps too
    kernel.interrupt()
    kernel.finish(run, timeout=10)
    assert run.status == "error"
    assert "line 2" in run.traceback
    assert "nbcpu/notebook" not in run.traceback
    assert run.displays
    assert kernel.value("p.summary.outcome") == "interrupted"


def test_tb_shows_the_cells_traceback_again(kernel):
    first = kernel.run("%%cpuprofile --quiet\n1 / 0", check=False)
    assert kernel.run("%tb", check=False).traceback == first.traceback


def test_await_runs_on_the_kernels_own_loop(kernel):
    kernel.run("import asyncio\ntask = asyncio.ensure_future(asyncio.sleep(0.4, 'done'))")
    profile = kernel.profile("x = 1\nx = await task\nawait asyncio.sleep(0.5)")
    assert kernel.value("x") == "done"
    assert 3 in [line["line"] for line in profile["lines"]]


def test_lines_keep_their_numbers(kernel):
    profile = kernel.profile("\n\nx = !echo \\\n  one\ntime.sleep(0.5)")
    slowest = max(profile["lines"], key=lambda line: line["wall_s"])
    assert (slowest["file"], slowest["line"]) == (None, 5)


def test_the_line_magic_assigns_and_returns(kernel):
    assert kernel.run("%cpuprofile --quiet -o p y = {'a': '$b'}; y").results == ["{'a': '$b'}"]
    kernel.run("z = %cpuprofile --quiet len(y)\nimport asyncio\nw = %cpuprofile --quiet await asyncio.sleep(0, 5)")
    assert kernel.value("[z, w, p.summary.outcome]") == [1, 5, "ok"]


def test_the_line_magic_sees_a_functions_locals(kernel):
    kernel.run("def f(k):\n    found = %cpuprofile -o p [k * n for n in range(3)]\n    return found")
    assert kernel.run("f(2)").results == ["[0, 2, 4]"]
    assert kernel.value("['k' in globals(), p.summary.outcome]") == [False, "ok"]


def test_an_error_under_the_line_magic_can_be_caught(kernel):
    kernel.run("try:\n    %cpuprofile --quiet -o p 1 / 0\nexcept ZeroDivisionError:\n    caught = True")
    assert kernel.value("[caught, p.summary.outcome]") == [True, "error"]


@pytest.mark.parametrize(
    "code",
    [
        "x = 0\n%cpuprofile --quiet 1 / x\nx = 1",
        "%%time\n%%cpuprofile --quiet\nx = 0\n1 / x\nx = 1",
        "import asyncio; x = 0\n%cpuprofile --quiet 1 / await asyncio.sleep(0, x)\nx = 1",
    ],
)
def test_an_error_stops_the_code_around_the_magic(kernel, code):
    run = kernel.run(code, check=False)
    assert "ZeroDivisionError" in run.traceback
    assert "nbcpu/notebook" not in run.traceback
    assert kernel.value("x") == 0


@pytest.mark.parametrize(
    "line",
    [
        "%%cpuprofile --wait sometimes",
        "%%cpuprofile --interval 0",
        "%%cpuprofile --affinity 60000",
        "%%cpuprofile --save profile.txt",
        "%%cpuprofile --save no/such/folder/p.nbcpu",
        "%%threads many",
        "%%cputune --goal speed",
        "%%cputune --affinity 60000",
        "%%cputune --param size",
    ],
)
def test_a_bad_flag_is_refused_before_the_cell_runs(kernel, tmp_path, line):
    run = kernel.run(f"{line}\nopen('ran', 'w').close()", check=False)
    assert (run.reply["ename"], run.traceback) == ("UsageError", "")
    assert not (tmp_path / "ran").exists()
