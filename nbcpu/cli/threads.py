"""Show the CPUs, limits and thread variables that a program started here gets.

For the pools and threads of a running program, use nbcpu attach.
"""

from __future__ import annotations

import argparse
import sys

from nbcpu.api.threads import threads
from nbcpu.cli import console
from nbcpu.views.text import threads_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  taskset -c 0-7 nbcpu threads --check"
    parser.add_argument("--check", action="store_true", help="test whether a heavy product reaches every allowed core")
    parser.add_argument("--json", action="store_true", help="print JSON, not the report")


def run(args: argparse.Namespace) -> int:
    if args.check:
        console.progress("running a large matrix product")
    try:
        result = threads(check=args.check)
    finally:
        console.progress()
    if args.json:
        console.print_json(result.to_dict())
    else:
        console.report(threads_text, result._record, sys.stdout)
    return 0
