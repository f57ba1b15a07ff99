"""The text, the picture and the plots of one report all ask the same of its profile. Runs in any process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

from nbcpu.model.profile import Profile

T = TypeVar("T")


def remember_last(compute: Callable[[Profile], T]) -> Callable[[Profile], T]:
    """Keeps the last answer for as long as its profile lives. The answer must not refer to the profile."""
    last: list[tuple[weakref.ref[Profile], T]] = []

    @functools.wraps(compute)
    def remembering(profile: Profile) -> T:
        for reference, answer in last[:]:
            if reference() is profile:
                return answer
        answer = compute(profile)
        last[:] = [(weakref.ref(profile, lambda _: last.clear()), answer)]
        return answer

    return remembering
