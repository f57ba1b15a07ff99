"""Queues signals, so that none can interrupt a recording or its saving. Runs in the `nbcpu` command."""

from __future__ import annotations

import contextlib
import signal
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType

from nbcpu.system import current_system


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
        """Blocks the signals, so that `take` learns who sent each. A child would inherit the block: start it first."""
        if current_system().tells_signal_senders:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
            self._restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)

    def take(self) -> Iterator[tuple[int, bool]]:
        """Each signal since the last call, and whether it came from a terminal's keys."""
        while self._arrived:
            number = self._arrived.popleft()
            yield number, number in KEYBOARD
        while pending := current_system().take_signal(self._numbers):
            number, from_terminal = pending
            yield number, from_terminal and number in KEYBOARD
