"""Phrases that several notices share. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Sequence

from nbcpu.model.settings import Settings

_NAMED = 3


def listed(items: Sequence[str], separator: str = ", ") -> str:
    return separator.join(items[:_NAMED]) + (f" and {len(items) - _NAMED} more" if len(items) > _NAMED else "")


def printable(path: str) -> str:
    """A name that is not UTF-8 holds surrogates, which no page or file can."""
    return path.encode(errors="backslashreplace").decode()


def describe(settings: Settings) -> str:
    parts = [
        settings.threads and f"{settings.threads} thread{'s' * (settings.threads != 1)}",
        settings.wait and f"{settings.wait} waiting",
        settings.affinity and f"affinity {settings.affinity}",
        *(f"{name}={value}" if value is not None else f"no {name}" for name, value in settings.env.items()),
        *(f"{name}={value!r:.40}" for name, value in settings.params.items()),
    ]
    return ", ".join(str(part) for part in parts if part) or "the current settings"
