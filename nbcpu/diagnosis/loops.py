"""Read from the source of a `while` loop which of its lines only ask whether something has happened.

Runs in any process. Calls such as `sleep` and `select` leave no Python frame, so the stacks alone cannot tell.
"""

from __future__ import annotations

import ast
import enum
import re
import textwrap
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import UnionType

from nbcpu.model.profile import Excerpt


class Step(enum.IntEnum):
    """What a line does. One that does several of these counts as the last."""

    NOTHING = enum.auto()
    CLOCK = enum.auto()  # reads the time
    FLAG = enum.auto()  # looks at a variable, which another thread may set
    MISSES = enum.auto()  # handles the error of a call that found nothing, and stays in the loop
    SLEEPS = enum.auto()
    ASKS = enum.auto()  # whether a queue, a socket or a task is ready
    TRIES = enum.auto()  # takes an item, under such a handler
    TAKES = enum.auto()
    WORKS = enum.auto()


_CLOCKS = ("time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "monotonic_ns", "now")
_ASK_WITHOUT_ARGUMENTS = (
    *("is_alive", "done", "ready", "running", "is_completed", "query", "locked"),
    *("empty", "full", "qsize", "active_count", "active_children"),
)
_ASK = ("poll", "exists", "isfile", "is_file", "waitpid")
_TAKE = ("get", "get_nowait", "put_nowait", "pop", "popleft", "result", "accept", "read")
_SELECTS = re.compile(r"(\b|_)sel(ect|ector)?\.select\(|timeout|^select\(.*\[\]")  # and not a data frame's columns
_LONGEST_SLEEP_S = 0.0005
_READ_ONLY = ("is_set", "len", "any", "all", "list", "values", "items")


@dataclass(frozen=True)
class Loop:
    file: str
    lines: range
    only_asks: bool  # on the path that it takes when nothing has happened
    counts: bool  # it also counts its turns there
    awaits: bool


def read_excerpt(excerpt: Excerpt, helpers: Collection[str]) -> tuple[dict[int, Step], Loop | None]:
    """The steps by line, and the loop if it is one. `helpers` are the user's functions, which are judged by theirs."""
    steps: dict[int, Step] = {}
    if (statement := _parse(excerpt.text)) is None:
        return steps, None
    for line, step in _steps(statement, helpers, retried=False):
        line += excerpt.line - 1
        steps[line] = max(step, steps.get(line, step))
    if not isinstance(statement, ast.While):
        return steps, None
    tested = {node.id for node in ast.walk(statement.test) if isinstance(node, ast.Name)}
    always = [
        each for each in _always_run([statement, *statement.body]) if steps[each.lineno + excerpt.line - 1] > Step.TRIES
    ]
    counts = [each for each in always if _is_counter(each, tested)]
    awaits = any(isinstance(node, ast.Await) for node in ast.walk(statement))
    return steps, Loop(excerpt.file, excerpt.lines, always == counts, bool(counts), awaits)


def _parse(text: str) -> ast.stmt | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as for an invalid escape
        for ending in ("", " pass"):  # a line alone may be the head of an `if`
            try:
                return next(iter(ast.parse(textwrap.dedent(text) + ending).body), None)
            except (SyntaxError, ValueError):
                continue
    return None


def _always_run(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for index, statement in enumerate(statements):
        yield statement
        if isinstance(statement, ast.With):
            yield from _always_run(statement.body)
        elif isinstance(statement, ast.Try):
            yield statement.body[0]
        if index and any(isinstance(node, ast.Continue) for node in ast.walk(statement)):
            return


def _is_counter(statement: ast.stmt, tested: Collection[str]) -> bool:
    if not (isinstance(statement, ast.AugAssign) and isinstance(statement.value, ast.Constant)):
        return False
    return not any(isinstance(node, ast.Name) and node.id in tested for node in ast.walk(statement.target))


def _steps(node: ast.stmt, helpers: Collection[str], retried: bool) -> Iterator[tuple[int, Step]]:
    step = _own_step(node, helpers)
    step = Step.TRIES if step is Step.TAKES and retried else step
    body: list[ast.stmt] = getattr(node, "body", [])
    last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
    yield from ((line, step) for line in range(node.lineno, last + 1))
    handlers = [each for each in getattr(node, "handlers", ()) if not _leaves(each.body[-1])]
    for handler in handlers:
        yield handler.lineno, Step.MISSES
        for line, inner in (pair for each in handler.body for pair in _steps(each, helpers, retried=False)):
            yield line, max(inner, Step.MISSES)
    retried = bool(handlers) or (isinstance(node, ast.With) and "suppress(" in ast.unparse(node.items[0]))
    for index, each in enumerate([*body, *getattr(node, "orelse", ()), *getattr(node, "finalbody", ())]):
        yield from _steps(each, helpers, retried and not index)


def _leaves(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Break | ast.Return | ast.Raise)


def _own_step(node: ast.stmt, helpers: Collection[str]) -> Step:
    """Without the statements in its body."""
    match node:
        case ast.Pass() | ast.Continue() | ast.Break() | ast.Try() | ast.Global() | ast.FunctionDef():
            return Step.NOTHING
        case ast.Assign(value=ast.Constant()):
            return Step.NOTHING
        case ast.With():
            return Step.FLAG
        case ast.While(test=ast.Compare(ops=[ast.NotIn()], left=value)):  # anywhere else, `in` may be a long search
            return _step_of(value, helpers)
        case ast.While(test=value) | ast.If(test=value) | ast.For(iter=value) | ast.Return(value=ast.expr() as value):
            step = _step_of(value, helpers)
            return Step.FLAG if step is Step.TAKES and _is_lookup(value) else step
        case ast.Expr(value=value) | ast.Assign(value=value):
            step = _step_of(value, ())
            return Step.WORKS if step in (Step.NOTHING, Step.FLAG) else step
    return Step.WORKS


def _is_lookup(value: ast.expr) -> bool:
    """As `state.get("done")`."""
    calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
    return all(_name(call) == "get" and call.args and _is_constant(call.args[0], str) for call in calls)


def _step_of(node: ast.AST, helpers: Collection[str]) -> Step:
    if isinstance(node, ast.Name):
        return Step.FLAG
    if isinstance(node, ast.In | ast.NotIn) or (isinstance(node, ast.operator) and not isinstance(node, ast.Sub)):
        return Step.WORKS
    if isinstance(node, ast.IfExp) and _step_of(node.test, helpers) is Step.ASKS:
        return Step.ASKS if _step_of(node.body, helpers) < Step.WORKS else Step.WORKS
    parts = [_step_of(part, helpers) for part in ast.iter_child_nodes(node)]
    most = max(parts, default=Step.NOTHING)
    if isinstance(node, ast.Call):
        own = _step_of_call(node, helpers)
        return own if most <= Step.FLAG else max(own, most)
    is_deadline = isinstance(node, ast.Compare | ast.BinOp) and Step.CLOCK in parts
    return Step.CLOCK if is_deadline and most <= Step.FLAG else most


def _step_of_call(call: ast.Call, helpers: Collection[str]) -> Step:
    name, arguments = _name(call), len(call.args) + len(call.keywords)
    is_number = arguments == 1 and bool(call.args) and _is_constant(call.args[0], int | float)
    if name in _CLOCKS and not arguments:
        return Step.CLOCK
    if name in ("sleep", "sched_yield"):  # CPU time in a long one is that of other tasks, which ran meanwhile
        return Step.WORKS if is_number and ast.literal_eval(call.args[0]) > _LONGEST_SLEEP_S else Step.SLEEPS
    if name in _ASK or (name in _ASK_WITHOUT_ARGUMENTS and not arguments):
        return Step.ASKS
    if name in ("wait", "acquire") and arguments:
        return Step.ASKS
    if name == "select" and (is_number or _SELECTS.search(ast.unparse(call))):
        return Step.ASKS
    if name in _TAKE or name.startswith("recv"):
        return Step.TAKES
    return Step.FLAG if name in _READ_ONLY or name in helpers else Step.WORKS


def _name(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _is_constant(node: ast.expr, kind: type | UnionType) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, kind)
