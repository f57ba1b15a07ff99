"""The supervisor's side of each kind of `Protection`. Runs in the supervisor."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from nbcpu.experiments.trials import messages as m
from nbcpu.experiments.trials.channel import Receiver, Sender
from nbcpu.experiments.trials.guard.caches import Caches
from nbcpu.experiments.trials.stamps import stamps_of
from nbcpu.experiments.trials.supervisor import cleanup
from nbcpu.system import current_system
from nbcpu.system.write_guard import Refusal

T = TypeVar("T")

_DRAIN_LIMIT_S = 2.0


class FileProtection:
    """It is also the `Policy` of the system's guard. Under the best-effort guard, trials write to `notes`."""

    def __init__(self, guarded: bool, tell_kernel: Callable[[m.FromSupervisor], None]) -> None:
        self._tell_kernel = tell_kernel
        self._in_trial = False
        self._caches = Caches(os.environ, None)
        self._made_by_imports: set[str] = set()  # they last as long as the servers
        self._noted: set[str] = set()
        self._drained = threading.Semaphore(0)
        read_end, self.notes = os.pipe()
        threading.Thread(target=self._read_notes, args=(read_end,), daemon=True).start()
        self._guard = current_system().write_guard(self) if guarded else None
        self.kind = m.Protection.SYSTEM if self._guard else m.Protection.BEST_EFFORT if guarded else m.Protection.NONE

    @property
    def busy_s(self) -> float:
        return self._guard.busy_s if self._guard else 0.0

    def launch(self, start: Callable[[], T]) -> T:
        return self._guard.launch(start) if self._guard else start()

    def begin_trial(self, request: m.TrialRequest) -> None:
        """Called once for each job."""
        if not self._in_trial:
            self._made_by_imports = set(self._guard.created() if self._guard else ())
            self._caches = Caches(request.live.environ, request.live.cwd)
            self._in_trial = True

    def between_runs(self) -> m.Leftovers:
        return cleanup.remove_between_runs(self._created())

    def end_trial(self, keep_files: bool, pids: Iterable[int]) -> m.Leftovers:
        """Once all its processes are dead."""
        was_in_trial, self._in_trial = self._in_trial, False
        if not self._guard:
            cleanup.remove_memory_of(pids)
            return m.Leftovers(kept=stamps_of(self._drain_notes()))
        created = self._created() if was_in_trial else {}
        leftovers = cleanup.remove_at_end(created, keep_files)
        self._guard.disown(created)
        return leftovers

    def close(self) -> None:
        """Once the servers are dead too."""
        self._made_by_imports = set()
        cleanup.remove_at_end(self._created(), keep=False)

    def is_cache(self, path: str) -> bool:
        return path in self._caches

    def stop(self, refusal: Refusal) -> bool:
        """An import that wants to write is not stopped: if it fails and the cell needs it, the cell tries again."""
        if self._in_trial:
            self._tell_kernel(refusal)
        return self._in_trial

    def opened_read_only(self, path: str) -> None:
        self._tell_kernel(m.OpenedReadOnly(path))

    def _created(self) -> dict[str, bool]:
        created = self._guard.created() if self._guard else {}
        return {path: is_untouched for path, is_untouched in created.items() if path not in self._made_by_imports}

    def _drain_notes(self) -> set[str]:
        """The paths that trials said they would create, and what native code has put in the new folders."""
        with open(self.notes, "wb", buffering=0, closefd=False) as pipe:
            Sender[m.GuardNote](pipe).send(None)
        self._drained.acquire(timeout=_DRAIN_LIMIT_S)
        noted, self._noted = self._noted, set()
        tops = (path for path in noted if os.path.dirname(path) not in noted and not os.path.islink(path))
        walked = (entry for top in tops for entry in os.walk(top))
        return noted | {os.path.join(folder, name) for folder, folders, files in walked for name in folders + files}

    def _read_notes(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as pipe:
            for note in Receiver[m.GuardNote](pipe):
                match note:
                    case m.Creating(path):
                        self._noted.add(path)
                    case Refusal():
                        self.stop(note)
                    case None:
                        self._drained.release()
