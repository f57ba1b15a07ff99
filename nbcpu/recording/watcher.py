"""Look at the cell's line from a thread inside, where the sampler cannot read this process's memory."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable
from types import FrameType

from nbcpu.recording.code_objects import Frame
from nbcpu.recording.stack import Sighting, is_cell, is_loader_wait

_LOOK_S = 0.04  # each look takes the GIL from the cell; at 25 a second that costs under 1%


class Watcher(threading.Thread):
    def __init__(self, file: str, function: str | None, tell: Callable[[Sighting], None]) -> None:
        super().__init__(name="nbcpu-lines", daemon=True)
        self._file, self._function, self._tell = file, function, tell
        self._watched = threading.get_ident()
        self._done = threading.Event()

    def run(self) -> None:
        jitter, wait_s = random.Random(), 0.004
        while not self._done.wait(wait_s * jitter.uniform(0.5, 1.5)):
            wait_s = min(1.5 * wait_s, _LOOK_S)
            if sighting := self._look(sys._current_frames().get(self._watched)):
                self._tell(sighting)

    def finish(self) -> None:
        self._done.set()
        self.join()

    def _look(self, frame: FrameType | None) -> Sighting | None:
        innermost, awaits_loader = None, False
        while frame:
            file, function = frame.f_code.co_filename, frame.f_code.co_name
            if is_cell(file, function, self._file, self._function):
                return Sighting(frame.f_lineno, innermost, awaits_loader) if frame.f_lineno else None
            innermost = innermost or Frame(file, function, frame.f_lineno or 0)
            awaits_loader |= is_loader_wait(file, function)
            frame = frame.f_back
        return None
