"""Sample the cell's stack from a thread, where the sampler cannot read this process's memory. Runs in the kernel."""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable
from types import FrameType

from nbcpu.recording.events import Cell
from nbcpu.recording.messages import LineSeen
from nbcpu.runtimes.traits import is_loader_wait

_FIRST_GAP_S = 0.004  # the gaps grow from this, so that a short cell gets samples too
_GAP_S = 0.04  # each sample takes the GIL from the cell; at 25 a second that costs under 1%


class LineThread(threading.Thread):
    """Samples the thread that creates it."""

    def __init__(self, cell: Cell, tell: Callable[[LineSeen], None]) -> None:
        super().__init__(name="nbcpu-lines", daemon=True)
        self._cell, self._tell = cell, tell
        self._watched = threading.get_ident()
        self._done = threading.Event()

    def run(self) -> None:
        jitter, gap_s = random.Random(), _FIRST_GAP_S
        while not self._done.wait(gap_s * jitter.uniform(0.5, 1.5)):
            gap_s = min(1.5 * gap_s, _GAP_S)
            if seen := self._sample(sys._current_frames().get(self._watched)):
                self._tell(seen)

    def finish(self) -> None:
        self._done.set()
        if self.is_alive():
            self.join()

    def _sample(self, frame: FrameType | None) -> LineSeen | None:
        innermost, awaits_loader = None, False
        while frame:
            file, function, line = frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno or 0
            if (file, function) == self._cell.code_names:
                return LineSeen(line, awaits_loader, *innermost or ("", "", 0)) if line else None
            innermost = innermost or (file, function, line)
            awaits_loader |= is_loader_wait(file, function)
            frame = frame.f_back
        return None
