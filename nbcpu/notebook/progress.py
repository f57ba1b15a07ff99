"""Progress in words."""

from __future__ import annotations

import shutil
import sys
from typing import TYPE_CHECKING

from nbcpu.views.words import clean

if TYPE_CHECKING:
    from nbcpu.api.rerun import Progress


def progress_line(progress: Progress) -> str:
    left = "" if progress.left_s is None else f", about {max(1, round(progress.left_s))} s left"
    return progress.message.rstrip(".") + left


def rewrite_line(text: str) -> None:
    """On a terminal only. An empty text clears the line."""
    if sys.stderr.isatty():
        print("\r\x1b[K" + clean(text, shutil.get_terminal_size().columns - 1), end="", file=sys.stderr, flush=True)
