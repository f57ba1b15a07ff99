"""Guess from a running thread's C stack which library it is in. Without perf, nothing tells its stack pointer."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterable, Iterator

from nbcpu.runtimes.owners import is_plumbing, library_name
from nbcpu.system.linux.memory import AddressSpace

_DEPTH, _NEAR, _PIECE = 65_536, 8192, 256  # bytes


class NativeStack:
    def __init__(self, pid: int, memory: int) -> None:
        self._space, self._memory = AddressSpace(pid), memory
        self._mapped_until = 0.0

    def library_below(self, top: int, without_gil: bool) -> str:
        """`top` is in the interpreter's innermost C frame. Below it, live frames lie among the remains of old ones."""
        if time.monotonic() > self._mapped_until:
            self._mapped_until = time.monotonic() + 0.5
            if self._space.may_have_changed():
                self._space.refresh()
        before, after = (os.pread(self._memory, _DEPTH, top // 8 * 8 - _DEPTH) for _ in range(2))
        words = memoryview(after).cast("Q")
        pieces = reversed(range(0, len(after), _PIECE))
        changed = next((at for at in pieces if before[at : at + _PIECE] != after[at : at + _PIECE]), None)
        # What changes is live, and so are the frames above it. Failing that, the first call out of Python is.
        live = [] if changed is None else list(self._libraries(words[changed // 8 : (changed + _NEAR) // 8]))
        if live[:1] == ["python"] and not without_gil:
            return "python"
        found = itertools.chain(live, self._libraries(reversed(words[-_NEAR // 8 :])))
        library = next((name for name in found if name != "python"), "python")
        # Without the GIL, a call is past torch's binding.
        return "libtorch_cpu" if library in ("libtorch_python", "libc10") and without_gil else library

    def _libraries(self, words: Iterable[int]) -> Iterator[str]:
        for code in filter(None, map(self._space.code_at, filter(None, words))):
            if not is_plumbing(code):
                yield "python" if code.name.startswith(("python", "libpython")) else library_name(code.path)
