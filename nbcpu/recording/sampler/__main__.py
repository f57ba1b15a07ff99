"""The sampler's process. It sleeps until told to start, and leaves when its input closes."""

from __future__ import annotations

import contextlib
import gc
import os
import sys

from nbcpu.recording.builder.builder import Builder
from nbcpu.recording.events import Event, Frame, StackSample, clock
from nbcpu.recording.messages import Channel, Follow, LineSeen, Ready, Recorded, Report, Start, Stop, Stopped, Suspended
from nbcpu.recording.probes.python_stack import open_stack
from nbcpu.recording.probes.workload import Workload
from nbcpu.recording.sampler.session import Session
from nbcpu.system import current_system


def record(channel: Channel, start: Start) -> None:
    system, builder = current_system(start.source), Builder()
    with (
        system.prompt_wakeups(),
        open_stack(system, start.target, start.interpreter) as stack,
        contextlib.closing(Workload(system, start.target, [*start.hidden, os.getpid()], builder.add)) as workload,
    ):
        session = Session(workload, stack, builder.add)
        channel.send(Ready(reads_stack=stack is not None))
        while not isinstance(message := channel.receive(max(session.wake_at - clock(), 0.0)), Stop):
            if isinstance(message, Suspended):
                session.suspended_at = StackSample(message.line)
            elif isinstance(message, Follow):
                workload.adopt(message.pids)
            elif isinstance(message, LineSeen):
                frame = Frame(message.innermost_file, message.innermost_function, message.innermost_line)
                session.add_stack(StackSample(message.line, frame if frame.file else None, message.awaits_loader))
            session.advance()
        session.end_cell()
        session.watch_tail(lambda seconds: channel.receive(seconds) is not None)
        channel.send(Stopped())
    while not isinstance(message := channel.receive(None), Report):
        pass  # a second Stop, which came too late to cut the tail short
    reported: list[Event] = [message.seen, *message.limits, message.finished]
    for event in reported:
        builder.add(event)
    channel.send(Recorded(builder.snapshot()))


def main() -> None:
    os.chdir(os.path.abspath(os.sep))  # so that it keeps no folder of the user's busy
    channel = Channel(sys.stdin.fileno(), sys.stdout.fileno())
    gc.freeze()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            if isinstance(message := channel.receive(None), Start):
                record(channel, message)


if __name__ == "__main__":
    main()
