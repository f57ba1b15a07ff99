"""Guess from a running thread's C stack which library it is in. Runs in the sampler.

Without perf nothing tells the thread's stack pointer, so live frames must be told from the remains of old ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from nbcpu.recording.events import clock
from nbcpu.recording.probes.addresses import work_in
from nbcpu.recording.probes.python_stack import Python, ThreadState
from nbcpu.runtimes.traits import library_behind_binding
from nbcpu.system.process import Memory

_DEPTH, _NEAR, _PIECE = 65_536, 8192, 256  # bytes: that are read, searched for frames, and compared at a time
_REFRESH_S = 0.5


class NativeStack:
    def __init__(self, memory: Memory, python: Python) -> None:
        self._memory, self._python, self._read = memory, python, python.read
        self._mapped_until = 0.0

    def library(self, thread: ThreadState) -> str:
        python = self._python
        if len({next(python.raw_frames(thread), None) for _ in range(4)}) > 1:
            return "python"
        top, without_gil = python.c_stack_top(thread), not python.holds_gil(thread)
        if clock() > self._mapped_until:
            self._mapped_until = clock() + _REFRESH_S
            if self._memory.may_have_changed():
                self._memory.refresh()
        before, after = (self._read(_DEPTH, top // 8 * 8 - _DEPTH) for _ in range(2))
        words = memoryview(after).cast("Q")
        pieces = reversed(range(0, len(after), _PIECE))
        changed = next((at for at in pieces if before[at : at + _PIECE] != after[at : at + _PIECE]), None)
        # What changes is live, and so are the frames above it. Failing that, the first call out of Python is.
        live = [] if changed is None else list(self._libraries(words[changed // 8 : (changed + _NEAR) // 8]))
        if live[:1] == ["python"] and not without_gil:
            return "python"
        found = itertools.chain(live, self._libraries(reversed(words[-_NEAR // 8 :])))
        library = next((name for name in found if name != "python"), "python")
        return library_behind_binding(library) if without_gil else library  # a binding holds the GIL

    def _libraries(self, words: Iterable[int]) -> Iterator[str]:
        for code in filter(None, map(self._memory.code_at, filter(None, words))):
            if not self._memory.is_common_code(code):
                yield work_in(code.path).library
