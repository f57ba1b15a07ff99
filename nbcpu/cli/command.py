"""The command that `nbcpu run` starts: it gets its input, output and signals as if nbcpu were not there."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import signal
import subprocess
import sys
import time

from nbcpu.cli.signals import ENDING, KEYBOARD, Signals, named
from nbcpu.model.cpus import Cpus
from nbcpu.model.errors import NbcpuError

PASSED_ON = KEYBOARD | ENDING | named("SIGUSR1", "SIGUSR2")

_GRACE_S = 3.0  # for a command to end after SIGTERM
_POLL_S = 0.02
_PR_SET_PDEATHSIG = 1


class StartError(NbcpuError):
    """The command did not start. `status` is what a shell gives for that."""

    def __init__(self, program: str, error: OSError) -> None:
        missing = error.errno == errno.ENOENT or not program
        reason = "command not found" if missing and not os.path.exists(program) else error.strerror
        if missing and os.path.exists(program):
            reason = "its interpreter was not found" if os.sep in program else f"not on the PATH; try ./{program}"
        super().__init__(f"cannot run {program!r}: {reason}")
        self.status = 127 if missing else 126


class Command:
    def __init__(self, argv: list[str], signals: Signals, duration_s: float | None) -> None:
        self._argv, self._signals, self._duration_s = argv, signals, duration_s
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0
        self._told_to_end: float | None = None
        self._signalled = False
        self.out_of_time = False
        # On a terminal it must share our process group, to read keys and to get Ctrl-C and Ctrl-Z. Elsewhere it has
        # its own, so that a signal for our whole group reaches it once, through us, and not twice.
        self._own_group = sys.platform == "linux" and not _has_terminal()

    def launch(self, env: dict[str, str], cpus: Cpus | None) -> None:
        prepare = functools.partial(_prepare, cpus, self._own_group) if sys.platform == "linux" else None
        try:
            self._process = subprocess.Popen(self._argv, env=env, close_fds=False, preexec_fn=prepare)
        except OSError as error:
            raise StartError(self._argv[0], error) from None
        self._started = time.monotonic()
        self._signals.learn_senders()
        if cpus and prepare is None:
            import psutil

            with contextlib.suppress(AttributeError, psutil.Error):  # macOS has no affinity
                psutil.Process(self._process.pid).cpu_affinity(list(cpus))

    def should_stop(self) -> bool:
        """Whether the recording is over. It does not wait long for a command that outlives SIGTERM."""
        if self._process is None:
            return False
        if not self._is_running(self._process):
            return True
        now = time.monotonic()
        self.out_of_time = self._duration_s is not None and now - self._started >= self._duration_s
        return self.out_of_time or (self._told_to_end is not None and now - self._told_to_end >= _GRACE_S)

    @property
    def outcome(self) -> str:
        status = None if self._process is None else self._process.returncode
        if self._signalled and not self.out_of_time:
            return "interrupted"
        return "error" if status else "ok"

    def end(self) -> None:
        """Ends the command and its descendants, by force if asking does not."""
        import psutil

        if self._process is None or self._process.poll() is not None:
            return
        root = psutil.Process(self._process.pid)
        family = {root, *root.children(recursive=True)}
        if self._own_group:  # these include descendants whose parent has gone
            family |= {each for each in psutil.process_iter() if _group_of(each.pid) == root.pid}
        for force in (False, True):
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill() if force else member.terminate()
            deadline = time.monotonic() + _GRACE_S
            while family and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                for member in list(family):
                    try:
                        family.update(member.children())
                        if member.status() == psutil.STATUS_ZOMBIE:
                            family.remove(member)
                    except psutil.Error:
                        family.remove(member)

    def wait(self) -> int:
        """Its exit status, as a shell reports it."""
        if self._process is None:
            return 0
        while self._is_running(self._process):
            time.sleep(_POLL_S)
        status = self._process.returncode
        return status if status >= 0 else 128 - status

    def _is_running(self, process: subprocess.Popen[bytes]) -> bool:
        """Passes on the signals that have come meanwhile."""
        running = process.poll() is None
        for number, from_keys in self._signals.take():
            stopping = number in KEYBOARD | ENDING
            self._signalled |= stopping
            if number in ENDING and self._told_to_end is None:
                self._told_to_end = time.monotonic()
            with contextlib.suppress(OSError):
                if running and self._own_group and stopping:
                    os.killpg(process.pid, number)
                elif running and (self._own_group or not from_keys):
                    process.send_signal(number)
        return running


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _prepare(cpus: Cpus | None, own_group: bool) -> None:
    """Runs in the child, before the command replaces it."""
    if cpus:
        os.sched_setaffinity(0, cpus)
    if own_group:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # the one signal that we cannot pass on
