"""What `run` and `attach` share: their flags, and what becomes of a recording."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TextIO

from nbcpu.api.files import check_writable, save_profile
from nbcpu.cli import console
from nbcpu.model.errors import NbcpuError
from nbcpu.model.profile import Profile
from nbcpu.model.settings import parse_positive
from nbcpu.views.text import profile_text

INTERVAL_S = 0.01


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        dest="output",
        metavar="FILE",
        help="save as FILE.nbcpu (the profile), FILE.html (an offline page) or FILE.json (a trace for Perfetto)",
    )


def output_of(args: argparse.Namespace) -> Path | None:
    return None if args.output is None else check_writable(args.output)


def duration_of(args: argparse.Namespace) -> float | None:
    if args.duration is None:
        return None
    return parse_positive(args.duration.strip().removesuffix("s"), "the duration, in seconds,")


def ended(record: Profile, outcome: str, *notices: str) -> Profile:
    summary = dataclasses.replace(record.summary, outcome=outcome)
    return dataclasses.replace(record, summary=summary, notices=(*notices, *record.notices))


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
