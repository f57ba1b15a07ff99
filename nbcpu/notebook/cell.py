"""The user's code, compiled and run as IPython would, with nothing shown until the measuring is over."""

from __future__ import annotations

import ast
import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any

from nbcpu.notebook.coroutines import follow
from nbcpu.notebook.interrupts import InterruptHold, waking_the_loop

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


@dataclass(frozen=True)
class Ending:
    value: Any = None
    error: BaseException | None = None

    @property
    def outcome(self) -> str:
        if self.error is None:
            return "ok"
        # ipykernel interrupts a cell that awaits by cancelling it.
        return "interrupted" if isinstance(self.error, KeyboardInterrupt | asyncio.CancelledError) else "error"


def to_python(shell: InteractiveShell, source: str) -> str:
    """`source` with magics and `!` commands turned into Python, and every line still at its own number."""
    typed = source.splitlines()
    number = next((number for number, line in enumerate(typed) if line.strip()), 0)
    lines = [""] * number
    for line in shell.transform_cell(source).split("\n"):
        lines.append(line)
        # IPython joins the lines of a command that goes on after a backslash.
        while "get_ipython()" in line and not line.endswith("\\") and "".join(typed[number : number + 1])[-1:] == "\\":
            lines.append("")
            number += 1
        number += 1
    return "\n".join(lines)


class UserCell:
    """Raises SyntaxError for code that cannot run. `local_ns` is the scope of the function around a line magic."""

    def __init__(self, shell: InteractiveShell, source: str, number: int, local_ns: dict[str, Any] | None) -> None:
        self.source = source
        self.python = to_python(shell, source)
        self.filename: str = shell.compile.cache(self.python, number, raw_code=source)
        self._shell = shell
        self._local_ns = None if local_ns is shell.user_ns else local_ns
        tree = shell.transform_ast(shell.compile.ast_parse(self.python, filename=self.filename))
        self._steps = self._compile(tree.body)

    @property
    def awaits(self) -> bool:
        return any(step.co_flags & inspect.CO_COROUTINE for step in self._steps)

    @property
    def in_function(self) -> bool:
        return self._local_ns is not None

    @property
    def namespace(self) -> dict[str, Any]:
        """All that the code can see. A function's locals are in it too, or comprehensions would miss them."""
        shared: dict[str, Any] = self._shell.user_global_ns
        return shared if self._local_ns is None else {**shared, **self._local_ns}

    async def run(self, hold: InterruptHold, suspended_at: Callable[[int], None]) -> Ending:
        """Never raises. Interrupt reaches the code as usual, and is held again once that has ended."""
        scopes = self.namespace, self._shell.user_ns if self._local_ns is None else self._local_ns
        value = None
        try:
            hold.release()
            for step in self._steps:
                value = eval(step, *scopes)
                if step.co_flags & inspect.CO_COROUTINE:
                    with waking_the_loop():
                        value = await follow(value, suspended_at)
            hold.hold()
        except BaseException as error:
            hold.hold()
            return Ending(error=self._from_the_cell(error))
        return Ending(None if self._is_silenced() else value)

    def _compile(self, statements: list[ast.stmt]) -> list[CodeType]:
        """One step a statement, as IPython has it; the last is an expression where its value is to be shown."""
        shown = self._shell.ast_node_interactivity
        if statements and shown == "last_expr_or_assign" and (name := _assigned_name(statements[-1])):
            statements.append(ast.fix_missing_locations(ast.copy_location(ast.Expr(name), statements[-1])))
        steps, compiler = [], self._shell.compile
        with compiler.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if self._shell.autoawait else 0):
            for statement in statements:
                last = statement is statements[-1]
                tree: Any
                if last and shown != "none" and isinstance(statement, ast.Expr):
                    tree, mode = ast.Expression(statement.value), "eval"
                elif (shown == "all" or (last and shown == "last")) and not self._is_silenced():
                    tree, mode = ast.Interactive([statement]), "single"
                else:
                    tree, mode = ast.Module([statement], []), "exec"
                steps.append(compiler(tree, self.filename, mode))
        return steps

    def _is_silenced(self) -> bool:
        return ";" in self.python and bool(self._shell.displayhook.semicolon_at_end_of_expression(self.python))

    def _from_the_cell(self, error: BaseException) -> BaseException:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code.co_filename != self.filename:
            traceback = traceback.tb_next
        return error.with_traceback(traceback)


def _assigned_name(statement: ast.stmt) -> ast.Name | None:
    target = None
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        target = statement.targets[0]
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign):
        target = statement.target
    return ast.Name(target.id, ast.Load()) if isinstance(target, ast.Name) else None
