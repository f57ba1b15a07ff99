"""`nbcpu run`: profiles a command and its descendants. Runs in the `nbcpu` command, which is also the sampler."""

from __future__ import annotations

import dataclasses
import sys

from nbcpu.api.profiling import run_command
from nbcpu.cli import console
from nbcpu.cli.command import PASSED_ON, Command, StartError
from nbcpu.cli.output import output_path, save_and_report
from nbcpu.cli.signals import Signals
from nbcpu.model.flags import Flags
from nbcpu.model.profile import Profile


def run(flags: Flags, argv: list[str]) -> int:
    output = output_path(flags)
    with Signals(PASSED_ON) as signals:
        command = Command(argv, signals, flags.get("--duration"))
        try:
            profile = run_command(argv, command.launch, flags.settings, flags.interval_s, command.should_stop)
            record = _with_outcome(profile._record, command)
            if command.out_of_time:
                command.end()
            saved = save_and_report(record, output, sys.stderr)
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
