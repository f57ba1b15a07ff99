"""Read and change environment variables. Runs in any process."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping

from nbcpu.system import current_system

Changes = dict[str, str | None]  # None unsets


def apply_environment(base: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**base, **changes}.items() if value is not None}


def change_environment(changes: Mapping[str, str | None]) -> Changes:
    """Change `os.environ`, and return the changes that put it back."""
    before = {name: os.environ.get(name) for name in changes}
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


@functools.cache
def start_environment() -> dict[str, str]:
    """The environment that this process was started with. Where that is unknown, as it was at the first call."""
    return current_system().start_environment() or dict(os.environ)


def count_in(value: str | None) -> int | None:
    """The thread count that a variable asks for: of `4,2`, the outer level."""
    match = re.fullmatch(r"\s*\+?([0-9]{1,9})\s*(,[\s0-9,]*)?", value or "")
    return (int(match[1]) or None) if match else None


def word_in(env: Mapping[str, str], name: str) -> str:
    """A value as OpenMP reads it, whatever its case and spaces. Empty if it is unset."""
    return env.get(name, "").strip().lower()


def is_on(env: Mapping[str, str], name: str) -> bool:
    return word_in(env, name) not in ("", "false", "none", "disabled")
