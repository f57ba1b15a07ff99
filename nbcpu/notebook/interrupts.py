"""Defers Interrupt while nbcpu starts or stops, and delivers it while the user's code awaits. Runs in the kernel."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class InterruptHold:
    """While it holds, the first Interrupt is only noted in `arrived`; a second one raises as usual."""

    def __init__(self) -> None:
        self.arrived = False
        self._previous: Any = None

    def __enter__(self) -> InterruptHold:
        self.hold()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def hold(self) -> None:
        # A handler that was installed natively (None) cannot be put back.
        if self._previous is None and on_main_thread():
            self._previous = signal.getsignal(signal.SIGINT)
            if self._previous is not None:
                signal.signal(signal.SIGINT, self._note)

    def release(self) -> None:
        previous, self._previous = self._previous, None
        if previous is not None:
            signal.signal(signal.SIGINT, previous)

    def _note(self, *_: object) -> None:
        if self.arrived:
            raise KeyboardInterrupt
        self.arrived = True


@contextlib.contextmanager
def waking_the_loop() -> Iterator[None]:
    """ipykernel's handler queues the cell's cancellation, but leaves the event loop asleep until its next event."""
    handler = signal.getsignal(signal.SIGINT)
    # Python's own handler raises, which wakes the loop.
    if not (callable(handler) and handler is not signal.default_int_handler and on_main_thread()):
        yield
        return

    def wake_too(number: int, frame: Any) -> None:
        handler(number, frame)
        with contextlib.suppress(RuntimeError):  # no loop of asyncio's, as under trio
            asyncio.get_running_loop().call_soon_threadsafe(lambda: None)

    signal.signal(signal.SIGINT, wake_too)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is wake_too:  # else the code has set one of its own
            signal.signal(signal.SIGINT, handler)


def on_main_thread() -> bool:
    """Only it gets signals, and may set their handlers."""
    return threading.current_thread() is threading.main_thread()
