"""Search for the settings under which a command runs best, and prove them against the current ones.

The whole command is timed, and it runs many times, with no input and with its output hidden.
Nothing keeps it from overwriting its files. Ctrl-C and SIGTERM keep the trials so far.
"""

from __future__ import annotations

import argparse
import json
import shlex
import sys
import threading

from nbcpu.api.files import check_writable, write_atomically
from nbcpu.api.tuning import Progress, command_line, parse_request, tune_command
from nbcpu.cli import console, flags
from nbcpu.cli.signals import ENDING, INTERRUPTED, KEYBOARD, Signals
from nbcpu.views.text import tuning_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-o FILE.json] [flags] -- COMMAND..."
    parser.epilog = (
        "With none of --threads, --wait, --affinity and --param, it searches the first three.\n\n"
        "examples:\n"
        "  nbcpu tune -- python train.py --steps 200\n"
        "  nbcpu tune --threads 1,2,4 --param workers=0,4 -- python train.py --workers {workers}"
    )
    add = parser.add_argument
    add("-o", dest="output", metavar="FILE.json", help="write the result there as well")
    add("--threads", action="append", metavar="N,N", help="threads per pool to try")
    add("--wait", action="append", metavar="W,W", help="wait policies to try: default, active, passive")
    add("--affinity", action="append", metavar="CPUS", help="CPUs to try: 0-3,8, all, physical or node:N; repeatable")
    add("--param", action="append", metavar="NAME=V1,V2", help="values for {NAME} in the command; repeatable")
    add("--env", action="append", metavar="NAME=VALUE", help="set this in every trial; repeatable")
    add("--unset", action="append", metavar="NAME", help="unset this in every trial; repeatable")
    add("--jobs", metavar="N", help="run N copies at once, each with its NBCPU_JOB, and judge them together")
    add("--goal", metavar="time|cpu", help="the fastest (default), or the least CPU time within 10%% of it")
    add("--budget", metavar="SECONDS", help="stop searching then; 60 by default")
    add("--allow-writes", action="store_true", help="changes nothing: a command may always write its files")
    add("--quiet", action="store_true", help="show neither progress nor the report")
    flags.add_command(parser)


def run(args: argparse.Namespace) -> int:
    argv = flags.command_of(args)
    request = parse_request(
        threads=args.threads,
        wait=args.wait,
        affinity=args.affinity,
        params=args.param,
        env=args.env,
        unset=args.unset,
        jobs=args.jobs,
        goal=args.goal,
        budget=args.budget,
        literal_params=False,
    )
    output = None if args.output is None else check_writable(args.output, (".json",))
    cancel = threading.Event()
    with Signals(KEYBOARD | ENDING, on_arrival=cancel.set):
        try:
            result = tune_command(argv, request, on_progress=None if args.quiet else _show_progress, cancel=cancel)
        finally:
            console.progress()
    record = result._record
    try:
        if not args.quiet:
            console.report(tuning_text, record, sys.stdout)
            if words := command_line(argv, record):
                console.say(f"run it as: {shlex.join(words)}")
    finally:
        if output:
            write_atomically(output, json.dumps(result.to_dict(), indent=2).encode())
    return INTERRUPTED if record.outcome == "interrupted" else 0


def _show_progress(progress: Progress) -> None:
    console.progress(f"{progress.message} (about {progress.left_s or 0:.0f} s left)")
