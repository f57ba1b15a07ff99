"""Profile a process that is already running, and its descendants.

It only reads: the process is not stopped, changed or restarted. The recording
ends with the process, after --duration, or at Ctrl-C or SIGTERM.
"""

from __future__ import annotations

import argparse
import sys
import time

from nbcpu.api.profiling import attach
from nbcpu.cli import console, flags, recording
from nbcpu.cli.signals import ENDING, KEYBOARD, Signals
from nbcpu.model.settings import parse_count

_HIGHEST_PID = 999_999_999


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example:\n  nbcpu attach 4242 --duration 10 -o server.nbcpu"
    parser.add_argument("pid", metavar="PID", help="the process to watch")
    flags.add_output(parser)
    parser.add_argument("--duration", metavar="SECONDS", help="end the recording after this long; the process goes on")


def run(args: argparse.Namespace) -> int:
    pid = parse_count(args.pid, "a process id", _HIGHEST_PID)
    duration_s, output = flags.duration_of(args), flags.output_of(args)
    with Signals(KEYBOARD | ENDING) as signals:
        clock = _Clock(pid, duration_s, signals)
        try:
            profile = attach(pid, recording.INTERVAL_S, clock.should_stop)
        finally:
            console.progress()
        return int(not recording.deliver(profile._record, output, sys.stdout))


class _Clock:
    def __init__(self, pid: int, duration_s: float | None, signals: Signals) -> None:
        self._pid, self._duration_s, self._signals = pid, duration_s, signals
        self._started: float | None = None
        self._shown_s = 0

    def should_stop(self) -> bool:
        if self._started is None:  # only now is it known that the process can be watched
            self._started = time.monotonic()
            span = "until it ends" if self._duration_s is None else f"for {self._duration_s:g} s"
            console.say(f"recording process {self._pid} {span}; Ctrl-C ends the recording sooner")
        elapsed_s = time.monotonic() - self._started
        if int(elapsed_s) > self._shown_s:
            self._shown_s = int(elapsed_s)
            console.progress(f"{self._shown_s} s recorded")
        return any(self._signals.take()) or (self._duration_s is not None and elapsed_s >= self._duration_s)
