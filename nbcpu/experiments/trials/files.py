"""What became of the files that the trials of one copy created, and the notices that say so. Runs in the kernel."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from nbcpu.experiments.trials.messages import Leftovers, Protection, Stamp
from nbcpu.experiments.trials.stamps import remove_unchanged, unchanged
from nbcpu.experiments.words import listed, printable


class TrialFiles:
    def __init__(self) -> None:
        self.protection = Protection.NONE  # of the current session
        self._kept: dict[str, Stamp] = {}
        self._removed: set[str] = set()
        self._doubtful: set[str] = set()
        self._read_only: set[str] = set()

    def begin_session(self, protection: Protection) -> None:
        """Remove what the last re-run kept, so that every run meets the same folder."""
        self.protection, self._removed, self._doubtful, self._read_only = protection, set(), set(), set()
        if protection is Protection.SYSTEM:
            self._doubtful = set(filter(os.path.lexists, self._kept.keys() - remove_unchanged(self._not_worked_on())))
        if protection is not Protection.BEST_EFFORT:
            self._kept = {}

    def add(self, leftovers: Iterable[Leftovers], read_only: Iterable[str]) -> None:
        for each in leftovers:
            self._removed |= each.removed
            self._kept |= each.kept
            self._doubtful |= each.doubtful
        self._read_only.update(read_only)

    def still_own(self) -> frozenset[str]:
        """The files of earlier trials that the next one may change, because nobody else has."""
        self._kept = {path: self._kept[path] for path in unchanged(self._kept)}
        return frozenset(self._kept)

    def notices(self) -> list[str]:
        found = self.notice_of_doubt()
        if kept := _outermost(self.still_own()):
            found.append(
                f"This run created {kept}. The next run of this copy removes what it created, unless changed."
                if self.protection is Protection.SYSTEM
                else f"The runs created {kept}. On this system nbcpu removes nothing."
            )
        if removed := _outermost(self._removed):
            found.append(f"Removed what the trials created: {removed}. --allow-writes keeps such files.")
        if self._read_only:
            names = listed(sorted(map(printable, self._read_only)))
            found.append(f"The file {names} could be read, but not written to. --allow-writes allows that.")
        return found

    def notice_of_doubt(self) -> list[str]:
        names = _outermost(self._doubtful)
        return [f"Kept {names}: a run created it, but another process may have changed it since."] if names else []

    def _not_worked_on(self) -> dict[str, Stamp]:
        """A folder stays whole once the user has changed a file in it: that file may be useless without the others."""
        changed = filter(os.path.lexists, self._kept.keys() - unchanged(self._kept))
        tops = {_top(path, self._kept) for path in changed}
        return {path: stamp for path, stamp in self._kept.items() if _top(path, self._kept) not in tops}


def _top(path: str, paths: Collection[str]) -> str:
    """The outermost of `paths` that holds this one."""
    folder = os.path.dirname(path)
    return _top(folder, paths) if folder in paths else path


def _outermost(paths: Collection[str]) -> str:
    return listed(sorted(printable(path) for path in paths if os.path.dirname(path) not in paths))
