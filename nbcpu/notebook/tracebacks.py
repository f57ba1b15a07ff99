"""Fails a cell as IPython does, for an error that was caught to show the profile after it. Runs in the kernel."""

from __future__ import annotations

import bdb
import inspect
import warnings
from types import TracebackType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionResult, InteractiveShell


def fail_cell(shell: InteractiveShell, execution: ExecutionResult, error: BaseException) -> None:
    def correct_the_record(_: object) -> None:  # IPython saw no exception, and has noted a success by now
        shell.last_execution_succeeded = False
        shell.events.unregister("post_run_cell", correct_the_record)

    execution.error_in_exec = error
    shell.events.register("post_run_cell", correct_the_record)
    _show(shell, error)


def _show(shell: InteractiveShell, error: BaseException) -> None:
    ran = error.__traceback__ is not None
    traceback = _below_run_code(error.__traceback__)
    details = type(error), error.with_traceback(traceback), traceback
    if isinstance(error, SyntaxError) and not isinstance(error, shell.custom_exceptions):
        # For this one IPython prefers `sys.exc_info()` to `details`, and on Python 3.10 that would hold our frame.
        shell.showtraceback(details, running_compiled_code=ran)
        return
    try:
        raise error  # parts of IPython look at the exception that is being handled
    except BaseException:
        error.__traceback__ = traceback
        if isinstance(error, SystemExit):
            shell.showtraceback(details, exception_only=True)
            warnings.warn_explicit("To exit: use 'exit', 'quit', or Ctrl-D.", UserWarning, "IPython", 0)
        elif isinstance(error, shell.custom_exceptions):
            shell.CustomTB(*details)
        elif not isinstance(error, bdb.BdbQuit):
            shell.showtraceback(details, running_compiled_code=ran)


def _below_run_code(traceback: TracebackType | None) -> TracebackType | None:
    """IPython, `%tb` and `%debug` expect a traceback to begin with IPython's own frame, and leave that out."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "run_code":
        frame = frame.f_back
    return TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno) if frame else traceback
