"""What happened when, in equal bins of time from the start of the cell to the end of its tail. Runs in any process.

The numbers are plain arrays: importing NumPy would start OpenBLAS in the process that is being measured.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Floats = array[float]
else:
    Floats = array


@dataclass(frozen=True)
class Series:
    """One value a bin from bin `start` on; zero outside."""

    start: int = 0
    values: Floats = field(default_factory=lambda: array("f"))

    def dense(self, length: int) -> list[float]:
        values = [0.0] * min(self.start, length) + self.values.tolist()
        return values[:length] + [0.0] * (length - len(values))


@dataclass(frozen=True)
class CoreTrack:
    """CPU seconds a bin. `other` is None where the machine does not report its load."""

    cpu: int
    own: Series
    other: Series | None


@dataclass(frozen=True)
class ThreadTrack:
    """CPU seconds a bin; `spin` is part of `busy`. `thread` is an index into the profile's threads."""

    thread: int
    busy: Series
    spin: Series


@dataclass(frozen=True)
class GpuTrack:
    """Seconds a bin in which the GPU ran a kernel."""

    index: int
    busy: Series


@dataclass(frozen=True)
class Timeline:
    step_s: float  # the interval asked for, doubled as often as a long run needed
    length: int
    work: Series  # CPU seconds a bin: the user time that is not known to be spin
    spin: Series
    system: Series
    peak: Series  # the most cores in use in any stretch that was merged into the bin
    line: Series  # the cell's line that was running; 0 where unknown
    cores: tuple[CoreTrack, ...] = ()
    threads: tuple[ThreadTrack, ...] = ()  # only threads that used the CPU
    gpus: tuple[GpuTrack, ...] = ()
    unsplit: Series = field(default_factory=Series)  # the part of `work` that is not known to be work either
