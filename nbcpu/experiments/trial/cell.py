"""Run a cell on the copy of its inputs."""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import gc
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from nbcpu.experiments.copying.loading import Fetch, load_inputs, remember_source
from nbcpu.experiments.messages import Fingerprint, Order
from nbcpu.experiments.trial.fingerprint import take_fingerprint
from nbcpu.model.profile import Profile
from nbcpu.recording.recorder import Cell, Recorder

_FILENAME = "<cell>"


class CellRunner:
    def __init__(self, order: Order, fetch: Fetch) -> None:
        self.error: str | None = None
        self.interrupted = False
        self.profile: Profile | None = None
        self._work, self._inputs, self._fetch = order.work, order.inputs, fetch
        self._parts = _compile(order.work.python)
        self._awaits = any(code.co_flags & inspect.CO_COROUTINE for code in self._parts)
        self._loaded: list[str] = []
        self._value: Any = None
        self._traceback = ""
        remember_source(_FILENAME, (order.work.source or order.work.python).splitlines(keepends=True))
        # With no file and no spec, as in a kernel: multiprocessing must not import it again.
        main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
        _stand_in_for_ipython(main, needed="get_ipython" in order.work.python)
        self._namespace = vars(main)
        self._namespace["__builtins__"] = builtins
        self._empty = dict(self._namespace)
        if self._awaits:
            importlib.import_module("asyncio")

    def load(self) -> None:
        if self._inputs:
            self._loaded = load_inputs(self._inputs, self._fetch)
        self._namespace.update(copy.deepcopy(self._work.variables))
        gc.collect()

    def unload(self) -> None:
        self._value = None
        self._namespace.clear()
        self._namespace.update(self._empty)
        gc.collect()

    def run(self) -> None:
        self.error, self.interrupted, self._traceback = None, False, ""
        try:
            if self._awaits:
                sys.modules["asyncio"].run(self._run_in_a_loop())
            else:
                for code in self._parts:
                    self._value = eval(code, self._namespace)
        except KeyboardInterrupt:
            self.interrupted = True
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                self._remember(error)

    def start_sampler(self) -> None:
        """It stays, asleep, after its first recording."""
        recorder = Recorder()
        recorder.start()
        recorder.stop()

    @contextlib.contextmanager
    def profiled(self, interval_s: float) -> Iterator[None]:
        cell = Cell(_FILENAME, self._work.source) if self._work.source else None
        recorder = Recorder(interval_s, cell, "cell" if cell else "block")
        recorder.start()
        yield
        self.profile = recorder.stop("interrupted" if self.interrupted else "error" if self.error else "ok")

    def show(self) -> None:
        """The traceback, or the last value, as the notebook would."""
        with contextlib.suppress(Exception):
            if self._traceback:
                print(self._traceback, end="", file=sys.__stderr__)
            elif self._value is not None and not self._work.python.rstrip().endswith(";"):
                print(repr(self._value), file=sys.__stdout__)

    def fingerprint(self) -> Fingerprint:
        names = [name for name in (*self._work.results, *self._loaded) if name not in self._work.variables]
        return take_fingerprint({"the last value": self._value} | {name: self._namespace.get(name) for name in names})

    async def _run_in_a_loop(self) -> None:
        for code in self._parts:
            value = eval(code, self._namespace)
            self._value = await value if code.co_flags & inspect.CO_COROUTINE else value

    def _remember(self, error: BaseException) -> None:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != _FILENAME:
            frames = frames.tb_next
        self._traceback = "".join(traceback.format_exception(type(error), error, frames))
        self.error = type(error).__name__
        with contextlib.suppress(Exception):
            self.error += f": {error}" if str(error) else ""


def _compile(python: str) -> list[CodeType]:
    """The statements, and apart from them a last expression."""
    body = ast.parse(python, _FILENAME).body
    trees: list[tuple[Any, str]] = [(ast.Module(body, []), "exec")]
    if body and isinstance(last := body[-1], ast.Expr):
        trees = [(ast.Module(body[:-1], []), "exec"), (ast.Expression(last.value), "eval")]
    return [compile(tree, _FILENAME, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True) for tree, mode in trees]


def _stand_in_for_ipython(main: ModuleType, needed: bool) -> None:
    """A real shell, for magics and `!` commands, is made only if something asks for one."""
    shells: list[Any] = []

    def get_ipython() -> Any:
        if not shells:
            from IPython.core.interactiveshell import InteractiveShell
            from traitlets.config import Config

            shells.append(InteractiveShell.instance(user_module=main, config=Config(HistoryManager={"enabled": False})))
            shells[0].magics_manager.lazy_magics.update(dict.fromkeys(("cpuprofile", "threads", "cputune"), "nbcpu"))
        return shells[0]

    def display(*values: object, **_: object) -> None:
        for value in values:
            print(repr(value))

    vars(builtins).update(get_ipython=get_ipython, display=display)
    if needed:
        get_ipython()
