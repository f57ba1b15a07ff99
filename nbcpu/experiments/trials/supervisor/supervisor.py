"""The supervisor's process. It passes messages on, holds the write guard, and collects output.

When a trial or the kernel ends, it kills every process that is left and removes what the trial created.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable

from nbcpu.experiments.trials import messages as m
from nbcpu.experiments.trials.channel import Receiver, Sender
from nbcpu.experiments.trials.supervisor.output import OutputPipe
from nbcpu.experiments.trials.supervisor.processes import ServerProcess, end_descendants
from nbcpu.experiments.trials.supervisor.protection import FileProtection
from nbcpu.system import current_system

_TAIL_CHARACTERS = 2000


class Supervisor:
    def __init__(self, guarded: bool, tell_kernel: Callable[[m.FromSupervisor], None]) -> None:
        self._tell_kernel = tell_kernel
        self._servers: dict[int, ServerProcess] = {}
        self._starting = threading.Lock()  # a server must be listed before its end is reported
        self._has_children = threading.Event()
        self._pids: set[int] = set()  # of this trial's processes
        self._shows_output, self._stderr_tail, self._guard_s = False, "", 0.0
        self._stdout, self._stderr = (OutputPipe(functools.partial(self._print, name)) for name in ("stdout", "stderr"))
        self._files = FileProtection(guarded, tell_kernel)
        tell_kernel(self._files.kind)
        if current_system().is_posix:
            threading.Thread(target=self._reap, daemon=True).start()

    def obey(self, order: m.ToSupervisor) -> None:
        match order:
            case m.StartServer(server, settings):
                self._start(server, settings)
            case m.StopServer(server):
                self._forget(server, kill=True)
            case m.TellServer(server, message):
                self._pass_on(server, message)
            case m.Interrupt(pid):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGINT)
            case m.RemoveFiles():
                self._tell_kernel(self._files.between_runs())
            case m.Sweep(keep_files):
                self._tell_kernel(self._sweep(keep_files))

    def close(self) -> None:
        self._servers.clear()
        self._sweep(keep_files=False)
        self._files.close()

    def _start(self, server: int, settings: m.StartSettings) -> None:
        pipes = (self._stdout.write_end, self._stderr.write_end, self._files.notes)
        with self._starting:
            started = self._files.launch(lambda: ServerProcess(settings, pipes, functools.partial(self._hear, server)))
            self._servers[server] = started
        self._has_children.set()
        if not current_system().is_posix:
            threading.Thread(target=lambda: self._ended(server, started.process.wait()), daemon=True).start()

    def _forget(self, server: int, kill: bool) -> None:
        if forgotten := self._servers.pop(server, None):
            forgotten.tell(None)
            self._pids.add(forgotten.process.pid)
            if kill:
                forgotten.process.kill()

    def _pass_on(self, server: int, message: m.ToServer) -> None:
        if isinstance(message, m.TrialRequest):
            self._drain_output()  # the kernel has already shown what the imports print
            self._shows_output, self._stderr_tail = message.shows_output, ""
            self._files.begin_trial(message)
        elif isinstance(message, m.Run):
            self._guard_s = self._files.busy_s
        if process := self._servers.get(server):
            process.tell(message)

    def _hear(self, server: int, message: m.FromServer) -> None:
        if isinstance(message, m.Began):
            self._pids.add(message.pid)
        elif isinstance(message, m.Report):
            message = dataclasses.replace(message, guard_s=self._files.busy_s - self._guard_s)
        self._tell_kernel(m.ServerSaid(server, message))

    def _sweep(self, keep_files: bool) -> m.Leftovers:
        ended = end_descendants(spare=[server.process.pid for server in list(self._servers.values())])
        pids, self._pids = self._pids | ended, set()
        self._drain_output()
        self._shows_output = False
        last_words = self._stderr_tail.strip().rpartition("\n")[2]
        return dataclasses.replace(self._files.end_trial(keep_files, pids), last_words=last_words)

    def _drain_output(self) -> None:
        self._stdout.drain()
        self._stderr.drain()

    def _print(self, stream: str, text: str) -> None:
        if stream == "stderr":
            self._stderr_tail = (self._stderr_tail + text)[-_TAIL_CHARACTERS:]
        if self._shows_output:
            self._tell_kernel(m.Output(stream, text))

    def _reap(self) -> None:
        """Wait for the servers, and for the orphans that this process adopts."""
        while self._has_children.wait():
            self._has_children.clear()
            with contextlib.suppress(ChildProcessError):
                while True:
                    pid, status = os.wait()
                    with self._starting:
                        ended = [number for number, server in list(self._servers.items()) if server.process.pid == pid]
                    for server in ended:
                        self._ended(server, os.waitstatus_to_exitcode(status))

    def _ended(self, server: int, status: int) -> None:
        self._forget(server, kill=False)
        self._tell_kernel(m.ServerSaid(server, m.ServerEnded(status)))


def main(guarded: bool) -> None:
    system = current_system()
    if system.is_posix:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the kernel may ignore it, and then no child can be waited for
    system.adopt_orphans()
    inbox: queue.SimpleQueue[m.ToSupervisor | None] = queue.SimpleQueue()

    def listen() -> None:
        with open(0, "rb", buffering=0) as pipe:
            for order in Receiver[m.ToSupervisor](pipe):
                inbox.put(order)
        inbox.put(None)

    threading.Thread(target=listen, daemon=True).start()
    with (
        open(1, "wb", buffering=0, closefd=False) as pipe,
        contextlib.closing(Supervisor(guarded, Sender[m.FromSupervisor](pipe).send)) as supervisor,
        contextlib.suppress(queue.Empty),
    ):
        idle_s = None
        while order := inbox.get(timeout=idle_s):
            idle_s = order.seconds if isinstance(order, m.LeaveIfIdle) else None
            supervisor.obey(order)


if __name__ == "__main__":
    try:
        main(guarded=sys.argv[1] == "guarded")
    except Exception:
        sys.excepthook(*sys.exc_info())
    if current_system().is_posix and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # where orphans cannot be adopted, they are still in this group
    os._exit(0)
