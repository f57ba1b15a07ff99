"""The parent of the process that runs trials.

It runs none of the user's code, so it can always act: it passes messages on, collects output, and when
a trial or the kernel ends, it kills every process below it and removes what the trial created.
"""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from nbcpu.experiments.processes import leftovers, linux
from nbcpu.experiments.processes.wire import Message, Sender, receive
from nbcpu.system.affinity import set_masks

_BOOT = (
    "import sys, json; sys.path[:] = json.loads(sys.argv[1]); "
    "from nbcpu.experiments.trial.server import main; main(*map(int, sys.argv[2:]))"
)
_MARK = b"\0nbcpu: drained\0"
_TAIL_CHARACTERS = 2000


class Pump:
    """Reads one pipe of the trial's, and hands on its text."""

    def __init__(self, take: Callable[[str], None]) -> None:
        self._take, self._drained = take, threading.Semaphore(0)
        self._read_end, self.write_end = os.pipe()
        _in_background(self._pump)

    def drain(self) -> None:
        """Wait until all that was written so far has been handed on."""
        os.write(self.write_end, _MARK)
        self._drained.acquire(timeout=2)

    def _pump(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := os.read(self._read_end, 1 << 20):  # more than a pipe holds, so a mark is never cut in two
            if text := decoder.decode(data.replace(_MARK, b"")):
                self._take(text)
            if _MARK in data:
                self._drained.release()


class Guardian:
    def __init__(self, kernel: Sender, env: dict[str, str]) -> None:
        self._kernel = kernel
        self._for_server: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._order: Any = None
        self._pids: set[int] = set()
        self._created: dict[str, None] = {}
        self._tail = self._unfinished_note = ""
        self._pumps = (Pump(self._take_stdout), Pump(self._take_stderr), Pump(self._take_notes))
        stdout, stderr, notes = (pump.write_end for pump in self._pumps)
        (orders_in, orders_out), (answers_in, answers_out) = os.pipe(), os.pipe()
        self._server = _start_server(env, stdout, stderr, (orders_in, answers_out, notes))
        os.close(orders_in)
        os.close(answers_out)
        _in_background(self._pass_orders, orders_out)
        _in_background(self._pass_answers, answers_in)
        _in_background(self._reap)

    def obey(self, kind: str, value: Any) -> None:
        if kind == "interrupt":
            with contextlib.suppress(OSError):
                os.kill(value, signal.SIGINT)
        elif kind == "remove-files":
            self._kernel.send("removed", self._settle_files(keep=False))
        elif kind == "sweep":
            self._kernel.send("swept", (self.sweep(*value), self._tail))
        else:
            if kind == "trial":
                self._order, self._tail = value, ""
            self._for_server.put((kind, value))

    def sweep(self, spare_server: bool, keep_files: bool) -> dict[str, leftovers.Stamp]:
        self._pids |= leftovers.end_descendants([self._server.pid] if spare_server else [])
        self._drain()
        leftovers.remove_scratch(list(self._created), self._pids)
        stamps = self._settle_files(keep_files)
        self._created, self._pids = {}, set()
        return stamps

    def _settle_files(self, keep: bool) -> dict[str, leftovers.Stamp]:
        self._drain()
        if self._order is None or self._order.allow_writes:
            return {}
        created = [path for path in list(self._created) if not leftovers.is_scratch(path)]
        stamps = leftovers.stamps_of(created, self._order.since)
        if not keep:
            leftovers.remove_unchanged(stamps)
        return stamps

    def _drain(self) -> None:
        for pump in self._pumps:
            pump.drain()

    def _take_stdout(self, text: str, stream: str = "stdout") -> None:
        if self._order and self._order.shows_output:
            self._kernel.send("output", (stream, text))

    def _take_stderr(self, text: str) -> None:
        self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
        self._take_stdout(text, "stderr")

    def _take_notes(self, text: str) -> None:
        *lines, self._unfinished_note = (self._unfinished_note + text).split("\n")
        for line in lines:
            with contextlib.suppress(ValueError):
                kind, path = json.loads(line)
                if kind == "created":
                    self._created[path] = None
                else:
                    self._kernel.send("refused", (kind, path))

    def _pass_orders(self, descriptor: int) -> None:
        with open(descriptor, "wb", buffering=0) as pipe:
            server = Sender(pipe)
            while True:
                server.send(*self._for_server.get())

    def _pass_answers(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as pipe:
            while message := receive(pipe):
                if message[0] == "began":
                    self._pids.add(message[1])
                self._kernel.send(*message)

    def _reap(self) -> None:
        if os.name != "posix":
            self._kernel.send("gone", self._server.wait())
            return
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._server.pid:
                    self._kernel.send("gone", os.waitstatus_to_exitcode(status))


def _start_server(env: dict[str, str], stdout: int, stderr: int, pipes: tuple[int, ...]) -> subprocess.Popen[bytes]:
    options: dict[str, Any] = {"pass_fds": pipes}
    if sys.platform == "win32":
        import msvcrt

        pipes = tuple(map(msvcrt.get_osfhandle, pipes))
        for handle in pipes:
            os.set_handle_inheritable(handle, True)
        options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": list(pipes)})}
    command = [sys.executable, "-c", _BOOT, json.dumps(sys.path), *map(str, pipes)]
    home = os.path.dirname(__file__)  # not the user's folder, where a file could shadow a module that we import
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env, cwd=home, **options
    )


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _listen(inbox: queue.SimpleQueue[Message | None]) -> None:
    with open(0, "rb", buffering=0) as pipe:
        while message := receive(pipe):
            inbox.put(message)
    inbox.put(None)


def main() -> None:
    inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
    _in_background(_listen, inbox)
    if (first := inbox.get()) is None:
        return
    env, cpus = first[1]
    if cpus:
        set_masks({os.getpid(): cpus})
    linux.adopt_orphans()
    with open(1, "wb", buffering=0, closefd=False) as pipe:
        guardian, patience_s = Guardian(Sender(pipe), env), None
        try:
            while message := inbox.get(timeout=patience_s):
                patience_s = message[1] if message[0] == "rest" else None
                if patience_s is None:
                    guardian.obey(*message)
        except queue.Empty:
            pass
        finally:
            guardian.sweep(spare_server=False, keep_files=False)


if __name__ == "__main__":
    main()
    if os.name == "posix" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # where orphans cannot be adopted, they are still in this group
    os._exit(0)
