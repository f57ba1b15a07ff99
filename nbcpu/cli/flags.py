"""The arguments that several verbs take."""

from __future__ import annotations

import argparse
from pathlib import Path

from nbcpu.api.files import check_writable
from nbcpu.model.errors import BadValueError
from nbcpu.model.settings import parse_positive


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


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")
    parser.set_defaults(prog=parser.prog)


def command_of(args: argparse.Namespace) -> list[str]:
    argv: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not argv:
        raise BadValueError(f"name a command, as in: {args.prog} -- python train.py (see {args.prog} --help)")
    return argv
