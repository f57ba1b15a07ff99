"""Await the user's code, and tell where it waits. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator
from types import coroutine
from typing import Any, cast


@coroutine
def follow(step: Coroutine[Any, Any, Any], suspended_at: Callable[[int], None]) -> Generator[Any, Any, Any]:
    """Await `step`, and tell at which line it waits: a suspended frame is on no stack for a sampler to see."""
    resume: Callable[[Any], Any] = step.send
    message: Any = None
    while True:
        try:
            awaited = resume(message)
        except StopIteration as end:
            return end.value
        suspended_at(cast(Any, step).cr_frame.f_lineno)
        try:
            resume, message = step.send, (yield awaited)
        except BaseException as error:
            resume, message = step.throw, error.with_traceback(None)
