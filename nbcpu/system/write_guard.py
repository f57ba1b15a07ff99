"""The contract of a guard that the operating system holds over files. Runs in the supervisor of trials."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")


class Change(enum.Enum):
    """What a call would do to a file. Each value is the verb for it."""

    WRITE = "change"
    REMOVE = "remove"
    MOVE = "move"
    REPLACE = "replace"
    LINK = "link to"
    ATTRIBUTES = "change the mode, owner or times of"


@dataclass(frozen=True)
class Refusal:
    change: Change
    path: str | None  # None if the calling process does not let its arguments be read


class Policy(Protocol):
    """What a guard asks of its owner, from a thread of its own, while the calling process waits."""

    def is_cache(self, path: str) -> bool:
        """Whether anything may be done to this real path."""

    def stop(self, refusal: Refusal) -> bool:
        """True leaves the caller waiting until it is killed. False fails its call, as a read-only disk would."""

    def opened_read_only(self, path: str) -> None:
        """A database or a lock file was denied write access, which libraries ask for even to query or to lock."""


class WriteGuard(abc.ABC):
    """Guarded processes may create files, and change those that they created and nobody else has touched since.

    Devices and the policy's caches are free. Any other change is refused before it happens.
    """

    busy_s = 0.0  # spent on guarded calls so far, while their callers waited

    @abc.abstractmethod
    def launch(self, start: Callable[[], T]) -> T:
        """Call `start`. The processes that it starts, and all their descendants, are guarded for good."""

    @abc.abstractmethod
    def created(self) -> dict[str, bool]:
        """The paths that guarded processes created and that still exist, and whether each is provably untouched."""

    @abc.abstractmethod
    def disown(self, paths: Iterable[str]) -> None:
        """From now on these count as the user's."""
