"""Record cells unasked, so cheaply that it can stay on. Runs in the kernel."""

from __future__ import annotations

import dataclasses

from nbcpu.api.profiling import Cell, Profile, Recording
from nbcpu.model.errors import NbcpuError
from nbcpu.recording.client.recorder import Recorder, give_way

__all__ = ["Cell", "begin", "give_way", "prepare"]

_DELAY_S = 0.05  # most cells have ended by then, and never make the sampler work
_INTERVAL_S = 0.05
_NOTICE = f"%cpuwatch leaves out a cell's first {_DELAY_S * 1000:g} ms and the time after it, and samples less often."


def prepare() -> None:
    """Start the sampler and load the rules, so that no cell pays for that. Raises NbcpuError if it cannot record."""
    recording = Recording(_INTERVAL_S, Cell("", ""))
    recording.start()
    profile = recording.stop()
    if not profile.threads:
        raise NbcpuError(f"cells cannot be watched. {' '.join(profile.notices)}")


def begin(cell: Cell) -> Watched:
    """It waits for nothing. End it with its `end`, or with `give_way`, as any other recording or re-run does."""
    recording = Recording(_INTERVAL_S, cell)
    recording.start(_DELAY_S)
    return Watched(recording)


@dataclasses.dataclass(frozen=True)
class Watched:
    _recording: Recording

    def end(self, outcome: str, title: str) -> Profile | None:
        """None if it has given way."""
        try:
            Recorder.background.remove(self._recording.recorder)
        except ValueError:
            return None
        return Profile(dataclasses.replace(self._recording.stop(outcome, (_NOTICE,))._record, title=title))
