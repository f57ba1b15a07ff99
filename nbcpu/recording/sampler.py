"""The sampler's process. It sleeps until told to start, and leaves when its input closes."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import sys

from nbcpu.model.codec import from_plain, to_plain
from nbcpu.model.machine import Machine
from nbcpu.model.profile import Profile
from nbcpu.recording.channel import Channel, Message
from nbcpu.recording.code_objects import Frame
from nbcpu.recording.session import Session, open_source
from nbcpu.recording.stack import Sighting, StackReader, reads_own_stack
from nbcpu.recording.window import clock


def record(channel: Channel, request: Message) -> None:
    root, interval_s, machine = request["pid"], request["interval_s"], from_plain(Machine, request["machine"])
    stack = None
    if request["cell"] and reads_own_stack():
        with contextlib.suppress(OSError):
            stack = StackReader(root, *request["cell"])
    source = open_source(request["source"], root, [*request["hidden"], os.getpid()], machine, interval_s)
    with contextlib.closing(Session(source, root, machine, interval_s, stack)) as session:
        channel.send({"reads_stack": stack is not None})
        while True:
            message = session.wait(channel.receive)
            if message is None:
                session.advance()
            elif message["op"] == "stop":
                break
            elif message["op"] == "rest":
                session.resting = Sighting(message["line"], None, False)
            else:
                frame = message["frame"] and Frame(*message["frame"])
                session.lines.see(clock(), Sighting(message["line"], frame, message["awaits_loader"]))
        session.end_cell()
        session.watch_tail(lambda seconds: channel.receive(seconds) is not None)
        channel.send({"profile": to_plain(_with_stack_evidence(session, request["tid"]))})


def _with_stack_evidence(session: Session, tid: int) -> Profile:
    profile = session.profile()
    threads = list(profile.threads)
    for index, thread in enumerate(threads):
        if thread.tid == tid:
            loader = {"loader": session.lines.loader_wait_s} if session.lines.loader_wait_s else {}
            estimated = {name: share * (thread.user_s or 0.0) for name, share in session.library_shares().items()}
            threads[index] = dataclasses.replace(
                thread, waits=thread.waits | loader, libraries=thread.libraries or estimated
            )
    return dataclasses.replace(profile, threads=tuple(threads))


def main() -> None:
    os.chdir(os.path.abspath(os.sep))  # so that it keeps no folder of the user's busy
    channel = Channel(sys.stdin.fileno(), sys.stdout.fileno())
    gc.freeze()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            message = channel.receive(None)
            if message and message["op"] == "start":
                record(channel, message)


if __name__ == "__main__":
    main()
