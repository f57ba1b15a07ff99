"""This process's line to a sampler. One idle sampler is kept for the next recording."""

from __future__ import annotations

import contextlib
import os
import signal

from nbcpu.recording.channel import Channel, Message
from nbcpu.recording.window import clock
from nbcpu.runtimes.variables import thread_variables
from nbcpu.system.helpers import spawn_helper
from nbcpu.system.linux.syscalls import let_read_memory, loaded_libraries

_PATIENCE_S = 30.0


class Link:
    def __init__(self) -> None:
        # A preloaded OpenMP runtime, or its binding, is for the workload alone.
        unwanted = {"LD_PRELOAD", *thread_variables(os.environ)}
        env = {name: value for name, value in os.environ.items() if name not in unwanted}
        self.helper = spawn_helper("nbcpu.recording.sampler", env=env)
        self.channel = Channel(self.helper.stdout.fileno(), self.helper.stdin.fileno())
        self.was_stopped = False

    def answer(self) -> Message:
        """Raises EOFError or OSError if the sampler has died or hangs."""
        deadline = clock() + _PATIENCE_S
        while (message := self.channel.receive(0.1)) is None:
            if self.helper.is_stopped():
                self.was_stopped = True
                os.kill(self.helper.pid, signal.SIGCONT)
            if clock() > deadline:
                raise TimeoutError("the sampler does not answer")
        return message

    def discard(self) -> None:
        self.helper.kill()
        self.helper.close()


_idle: list[Link] = []


def start_recording(request: Message) -> tuple[Link, Message]:
    """Hand the request to a sampler, and return it with its answer."""
    with contextlib.suppress(IndexError, EOFError, OSError):  # none is idle, or it has died since
        return _ask(_idle.pop(), request)
    return _ask(Link(), request)


def _ask(link: Link, request: Message) -> tuple[Link, Message]:
    try:
        if request["source"] != "psutil" and not _uses_mpi():
            let_read_memory(link.helper.pid)
        link.channel.send(request)
        answer = link.answer()
    except BaseException:
        link.discard()
        raise
    link.was_stopped = False
    return link, answer


def _uses_mpi() -> bool:
    """Linux keeps one permission to read a process, and MPI needs it for its peers. It then covers the sampler too."""
    return any(os.path.basename(path).startswith(("libmpi.", "libucs.")) for path in loaded_libraries())


def release(link: Link) -> None:
    if _idle:
        link.discard()
    else:
        _idle.append(link)


def shutdown() -> None:
    while _idle:
        _idle.pop().discard()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
