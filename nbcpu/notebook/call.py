"""One call of a magic, and how its ending reaches the user as if the magic were not there."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from nbcpu.model.errors import BadValueError
from nbcpu.notebook.cell import Ending, UserCell
from nbcpu.notebook.flags import read_flags
from nbcpu.notebook.tracebacks import fail_cell
from nbcpu.views.words import clean_lines

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class Call:
    """A magic that is the whole cell shows the value or the traceback itself, ahead of the profile.

    Anywhere else, as in a function or under another magic, they are left in `ending` to be returned or raised.
    """

    running: ClassVar[list[Call]] = []  # outermost first

    def __init__(
        self,
        shell: InteractiveShell,
        name: str,
        line: str,
        body: str | None,
        local_ns: dict[str, Any] | None,
        *,
        can_await: bool,
    ) -> None:
        self.shell = shell
        self.magic = ("%" if body is None else "%%") + name
        self.flags = read_flags(self.magic, line)
        self.source = self.flags.statement if body is None else body
        self.quiet = "--quiet" in self.flags
        self.can_await = can_await
        self.ending = Ending()
        self._output = self.flags.output
        self._local_ns = local_ns
        self._streams = sys.stdout, sys.stderr  # the cell may replace them
        self._execution: Any = shell.displayhook.exec_result  # None outside a cell, as in a widget's callback
        self._put_off: list[Callable[[], None]] = []
        self._is_whole_cell = self._fills_the_cell()

    @property
    def was_unloaded(self) -> bool:
        """By the very code that is being profiled."""
        return "cpuprofile" not in self.shell.magics_manager.magics["cell"]

    def compile(self) -> UserCell | None:
        """None after a syntax error, which is then the call's ending."""
        if not self.source.strip() and self.magic == "%cpuprofile":
            raise BadValueError("%cpuprofile needs a statement; for a whole cell, use %%cpuprofile")
        number = self._execution and self._execution.execution_count
        try:
            return UserCell(self.shell, self.source, number or self.shell.execution_count, self._local_ns)
        except SyntaxError as error:
            mistake = error.with_traceback(None)
        self.end(Ending(error=mistake))
        return None

    def keep(self, result: object) -> None:
        if self._output:
            self.shell.user_ns[self._output] = result

    def end(self, ending: Ending) -> None:
        if not (self._is_whole_cell and self._execution):
            self.ending = ending
        elif ending.error:
            fail_cell(self.shell, self._execution, ending.error)
        elif not self._execution.info.silent:
            sys.displayhook(ending.value)

    def end_interrupted(self) -> None:
        """For an Interrupt that came outside the user's code. It must still stop the cells that are queued."""
        if not (self.ending.error or (self._execution and self._execution.error_in_exec)):
            self.end(Ending(error=KeyboardInterrupt()))

    def once_nothing_is_measured(self, step: Callable[[], None]) -> None:
        """Under another magic, drawing waits for that one to end: it would count as the cell's time."""
        if self.running[0] is self:
            self.catch_up()
            step()
        else:
            self.running[0]._put_off.append(step)

    def catch_up(self) -> None:
        while self._put_off:
            self._put_off.pop(0)()

    def warn(self, message: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the cell may have closed the stream
            print(f"nbcpu: {clean_lines(message)}", file=self._streams[1], flush=True)

    def tell(self, message: str) -> None:
        if not self.quiet:
            with contextlib.suppress(OSError, ValueError):
                print(f"nbcpu: {clean_lines(message)}", file=self._streams[0], flush=True)

    @contextlib.contextmanager
    def surviving(self, failure: str) -> Iterator[None]:
        """For work of ours whose failure must not cost the user the cell's result."""
        try:
            with contextlib.redirect_stdout(self._streams[0]), contextlib.redirect_stderr(self._streams[1]):
                yield
        except Exception as error:
            self.warn(f"{failure}: {str(error) or type(error).__name__}")

    def _fills_the_cell(self) -> bool:
        if self._execution is None or any(outer._execution is self._execution for outer in self.running):
            return False
        typed = (self._execution.info.raw_cell or "").strip()
        return typed.split(None, 1)[:1] == [self.magic] and (self.magic.startswith("%%") or "\n" not in typed)
