"""The `nbcpu` command. Each verb is a module with `add_arguments(parser)` and `run(args)`, imported when it is used."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from nbcpu.cli.console import say
from nbcpu.cli.signals import BROKEN_PIPE, INTERRUPTED
from nbcpu.model.errors import BadValueError, NbcpuError
from nbcpu.model.version import __version__

_VERBS = {
    "run": "profile a command and all its descendants",
    "attach": "profile a process that is already running, by reading only",
    "tune": "search for the settings under which a command runs best",
    "show": "report on saved profiles, merge those of several hosts, or convert them",
    "threads": "show this machine's CPUs and limits, and check that work reaches every core",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadValueError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except NbcpuError as error:
        say(str(error))
        return 2 if isinstance(error, BadValueError) else 1
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        return BROKEN_PIPE


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] not in _VERBS:
        overview = _overview()
        overview.parse_args(argv[:1])  # ends with help, the version or an error, unless there is no argument
        overview.print_help(sys.stderr)
        return 2
    verb = importlib.import_module(f"nbcpu.cli.{argv[0]}")
    parser = _Parser(
        prog=f"nbcpu {argv[0]}",
        description=verb.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    verb.add_arguments(parser)
    return int(verb.run(parser.parse_args(argv[1:])))


def _overview() -> _Parser:
    parser = _Parser(
        prog="nbcpu",
        description="See what every core and native thread did, learn why, and prove the fix.",
        epilog="For example: nbcpu run -o train.nbcpu -- python train.py. Each verb has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"nbcpu {__version__}")
    verbs = parser.add_subparsers(title="verbs", metavar="VERB")
    for name, summary in _VERBS.items():
        verbs.add_parser(name, help=summary)
    return parser
