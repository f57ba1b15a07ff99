"""The kernel's end of one process that runs trials."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbcpu.experiments.errors import CrashError, TooLongError, WriteRefusedError, describe_exit
from nbcpu.experiments.messages import Libraries
from nbcpu.experiments.processes.wire import Message, Sender, receive
from nbcpu.model.cpus import Cpus
from nbcpu.system.helpers import spawn_helper

_TICK_S = 0.1
_CLOSE_PATIENCE_S = 4.0


@dataclass(frozen=True)
class Start:
    """What cannot change once a process has started."""

    env: dict[str, str]
    cpus: Cpus | None = None


@dataclass
class Listener:
    """What happens while the kernel waits. `tick` may raise, to give up."""

    tick: Callable[[], None] = lambda: None
    handlers: dict[str, Callable[[Worker, Any], None]] = field(default_factory=dict)


class Worker:
    """Where it is safe, each trial is a fork of this process, made after the imports. Elsewhere it serves once."""

    def __init__(self, start: Start) -> None:
        self.start = start
        self.forks = False
        self.gone = False
        self.trial_pid: int | None = None  # while a trial's process is alive
        self.used_at = time.monotonic()
        self._libraries: Libraries | None = None
        self._imports_pending = 0
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        own_env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        self._helper = spawn_helper("nbcpu.experiments.processes.guardian", env=own_env)
        self.send = Sender(self._helper.stdin).send
        self._reader = threading.Thread(target=self._read, name="nbcpu-trials", daemon=True)
        try:
            self._reader.start()
            self.send("start", (start.env, start.cpus))
        except BaseException:
            self._helper.stdin.close()
            raise

    def load(self, libraries: Libraries) -> None:
        """Returns at once."""
        if libraries != self._libraries:
            self._libraries, self._imports_pending = libraries, self._imports_pending + 1
            self.send("import", libraries)

    def wait_until_loaded(self, listener: Listener, limit_s: float | None) -> None:
        while self._imports_pending:
            self.forks = self.expect("ready", listener, limit_s)
            self._imports_pending -= 1

    def expect(
        self, wanted: str, listener: Listener, limit_s: float | None, *, since: float = 0.0, ending: bool = False
    ) -> Any:
        """The value of the next message of that kind. Unless the trial is `ending`, its end is an error."""
        deadline = (since or time.monotonic()) + limit_s if limit_s else float("inf")
        ticked_at = time.monotonic()
        while (now := time.monotonic()) < deadline:
            if now - ticked_at >= _TICK_S:
                listener.tick()
                ticked_at = now
            try:
                kind, value = self._inbox.get(timeout=min(_TICK_S, deadline - now))
            except queue.Empty:
                continue
            if kind in ("ended", "gone", "closed"):
                self.trial_pid = None
            if kind == wanted:
                return value
            if kind in listener.handlers:
                listener.handlers[kind](self, value)
            elif kind == "closed":
                self._inbox.put((kind, value))
                raise CrashError("The process of the run was killed.")
            elif not ending:
                _raise_for(kind, value)
        raise TooLongError(f"Ended after {limit_s:.3g} s.")

    def ask_to_close(self) -> None:
        self.gone = True
        self._helper.stdin.close()

    def close(self) -> None:
        """The guardian cleans up when its input ends. One that does not answer is killed."""
        self.ask_to_close()
        try:
            self._reader.join(_CLOSE_PATIENCE_S)
        finally:
            if self._reader.is_alive():
                self._helper.kill()

    def _read(self) -> None:
        while message := receive(self._helper.stdout):
            self.gone = self.gone or message[0] == "gone"
            self._inbox.put(message)
        self.gone = True
        self._helper.kill()  # if the guardian was killed, its group is still there
        self._helper.close()
        self._inbox.put(("closed", None))


def _raise_for(kind: str, value: Any) -> None:
    if kind == "failed":
        raise value
    if kind == "refused":
        raise WriteRefusedError(
            f"Stopped before it could {value[0]} {value[1]}, which was already there. "
            "Use --allow-writes to let re-runs change existing files."
        )
    if kind in ("ended", "gone"):
        raise CrashError(f"The process of the run {describe_exit(value)}.")
