"""Signals as events to ask for, so that none can interrupt a recording or its saving."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType

INTERRUPTED, BROKEN_PIPE = 130, 141  # the exit statuses by which a shell reports SIGINT and SIGPIPE
_FROM_KERNEL = 0x80  # Linux's SI_KERNEL: the si_code of a terminal's signals


def named(*names: str) -> set[int]:
    """Those of these signals that the platform has."""
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


KEYBOARD = named("SIGINT", "SIGQUIT", "SIGBREAK")
ENDING = named("SIGTERM", "SIGHUP")


class Signals:
    """Within the block, these signals wait to be taken. One that was ignored, as under nohup, stays so."""

    def __init__(self, numbers: set[int], on_arrival: Callable[[], None] = lambda: None) -> None:
        self._on_arrival = on_arrival
        self._numbers = {number for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
        self._arrived: deque[int] = deque()
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> Signals:
        for number in self._numbers:
            self._restore.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    def __exit__(self, *_: object) -> None:
        self._restore.close()

    def _note(self, number: int, _: FrameType | None) -> None:
        self._arrived.append(number)
        self._on_arrival()

    def learn_senders(self) -> None:
        """From now on, tell a terminal's signals from kill's. A child would inherit this: start it first."""
        if sys.platform == "linux":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
            self._restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)

    def take(self) -> Iterator[tuple[int, bool]]:
        """Each signal since the last call, and whether it came from a terminal's keys."""
        while self._arrived:
            number = self._arrived.popleft()
            yield number, number in KEYBOARD
        if sys.platform == "linux":
            while sent := signal.sigtimedwait(self._numbers, 0):
                yield sent.si_signo, sent.si_signo in KEYBOARD and sent.si_code == _FROM_KERNEL
