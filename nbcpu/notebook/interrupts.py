"""Putting Interrupt off while nbcpu is between two states, as when it starts or stops a recording."""

from __future__ import annotations

import signal
import threading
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
        # Only the main thread gets signals, and a handler that was installed natively (None) cannot be put back.
        if self._previous is None and threading.current_thread() is threading.main_thread():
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
