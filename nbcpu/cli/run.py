"""Profile a command and all its descendants.

Input, output, signals and the exit status pass through; the report goes to stderr.
Ctrl-C and SIGTERM keep what was recorded.
"""

from __future__ import annotations

import argparse
import dataclasses
import sys

from nbcpu.api.profiling import run_command
from nbcpu.cli import console, flags, recording
from nbcpu.cli.command import PASSED_ON, Command, StartError
from nbcpu.cli.signals import Signals
from nbcpu.model.profile import Profile
from nbcpu.model.settings import Settings, parse_affinity, parse_count, parse_wait


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-o FILE] [--duration SECONDS] [--threads N] [--wait W] [--affinity CPUS] -- COMMAND..."
    parser.epilog = (
        "examples:\n"
        "  nbcpu run -o train.html -- python train.py\n"
        "  nbcpu run --threads 4 --wait passive -- torchrun --nproc-per-node 2 train.py"
    )
    flags.add_output(parser)
    parser.add_argument("--duration", metavar="SECONDS", help="end the recording, and the command, after this long")
    parser.add_argument("--threads", metavar="N", help="threads per pool")
    parser.add_argument("--wait", metavar="W", help="the pools' wait policy: default, active or passive")
    parser.add_argument("--affinity", metavar="CPUS", help="run on these CPUs: 0-3,8, all, physical or node:N")
    flags.add_command(parser)


def run(args: argparse.Namespace) -> int:
    argv = flags.command_of(args)
    settings = Settings(
        threads=None if args.threads is None else parse_count(args.threads, "the number of threads"),
        wait=None if args.wait is None else parse_wait(args.wait),
        affinity=None if args.affinity is None else parse_affinity(args.affinity),
    )
    duration_s, output = flags.duration_of(args), flags.output_of(args)
    with Signals(PASSED_ON) as signals:
        command = Command(argv, signals, duration_s)
        try:
            profile = run_command(argv, command.launch, settings, recording.INTERVAL_S, command.should_stop)
            record = _with_outcome(profile._record, command)
            if command.out_of_time:
                command.end()
            saved = recording.deliver(record, output, sys.stderr)
        except StartError as error:
            console.say(str(error))
            return error.status
        finally:
            status = command.wait()  # whatever became of the recording, the command is not cut short
    return (0 if command.out_of_time else status) or int(not saved)


def _with_outcome(record: Profile, command: Command) -> Profile:
    notices = record.notices
    if command.out_of_time:
        notices = (f"The command was ended after {command.duration_s:g} s, as --duration asks.", *notices)
    summary = dataclasses.replace(record.summary, outcome=command.outcome)
    return dataclasses.replace(record, summary=summary, notices=notices)
