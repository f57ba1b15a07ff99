"""Reports, messages and progress, fitted to the stream that they go to."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

from nbcpu.model.errors import NbcpuError
from nbcpu.views.terminal import ASCII_STAND_INS
from nbcpu.views.words import clean

_WIDTH = 120  # of a report, at most


def say(message: str) -> None:
    """One line on stderr."""
    _write(sys.stderr, f"nbcpu: {clean(message)}\n")


def report(view: Callable[..., str], record: object, stream: TextIO | None) -> None:
    color = _is_terminal(stream) and not os.environ.get("NO_COLOR")
    _write(stream, view(record, color=color, width=_width(stream)) + "\n")


def print_json(plain: dict[str, Any]) -> None:
    _write(sys.stdout, json.dumps(plain, indent=2) + "\n")


def progress(message: str = "") -> None:
    """A line on a terminal's stderr that the next one replaces. Without a message it is erased."""
    if _is_terminal(sys.stderr):
        _write(sys.stderr, f"\r\x1b[K{clean(message, _width(sys.stderr) - 1)}")


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def _width(stream: TextIO | None) -> int:
    with contextlib.suppress(OSError):
        if stream is not None and (columns := os.get_terminal_size(stream.fileno()).columns):
            return min(max(columns, 20), _WIDTH)
    return _WIDTH


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # closed before we started
        return
    encoding = stream.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(ASCII_STAND_INS).encode(encoding, "backslashreplace").decode(encoding)
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python tries again as it exits
        if stream is sys.stderr:  # nowhere left to complain, and the command's status must still be passed on
            return
        if isinstance(error, BrokenPipeError):
            raise
        raise NbcpuError(f"cannot write the report: {error.strerror}") from None
