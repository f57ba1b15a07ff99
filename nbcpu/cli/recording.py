"""What becomes of a recording: it is saved, and reported."""

from __future__ import annotations

from pathlib import Path
from typing import TextIO

from nbcpu.api.files import save_profile
from nbcpu.cli import console
from nbcpu.model.errors import NbcpuError
from nbcpu.model.profile import Profile
from nbcpu.views.text import profile_text

INTERVAL_S = 0.01


def save(record: Profile, path: Path) -> str:
    console.progress(f"writing {path}")
    try:
        return f"saved {save_profile(record, path)}"
    finally:
        console.progress()


def deliver(record: Profile, path: Path | None, stream: TextIO | None) -> bool:
    """Saves and reports, and tells whether saving worked. Neither is lost when the other fails."""
    message, saved = "", True
    try:
        message = "" if path is None else save(record, path)
    except NbcpuError as error:
        message, saved = str(error), False
    console.report(profile_text, record, stream)
    if message:
        console.say(message)
    return saved
