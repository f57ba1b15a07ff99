"""The child that `nbcpu run` starts, with its input, output and signals passed through. Runs in the `nbcpu` command."""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
import time
from collections.abc import Iterator

import psutil

from nbcpu.cli.signals import ENDING, KEYBOARD, Signals, named
from nbcpu.model.cpus import Cpus
from nbcpu.model.errors import BadValueError, NbcpuError
from nbcpu.system import current_system

PASSED_ON = KEYBOARD | ENDING | named("SIGUSR1", "SIGUSR2")

_GRACE_S = 3.0  # for a command to end after SIGTERM
_POLL_S = 0.02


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
        self._own_group = current_system().ties_to_parent and not _has_terminal()

    def launch(self, env: dict[str, str], cpus: Cpus | None) -> None:
        prepare = _start_own_group if self._own_group else None
        try:
            with _running_on(cpus):
                self._process = subprocess.Popen(self._argv, env=env, close_fds=False, preexec_fn=prepare)
        except OSError as error:
            raise StartError(self._argv[0], error) from None
        self._started = time.monotonic()
        self._signals.learn_senders()

    def should_stop(self) -> bool:
        """Whether the recording is over. It does not wait long for a command that outlives SIGTERM."""
        if self._process is None:
            return False
        if not self._is_running(self._process):
            return True
        now = time.monotonic()
        self.out_of_time = self._duration_s is not None and now - self._started >= self._duration_s
        return self.out_of_time or (self._told_to_end is not None and now - self._told_to_end >= _GRACE_S)

    def ending(self) -> tuple[str, tuple[str, ...]]:
        """The profile's outcome and notices, once the recording is over."""
        outcome = "error" if self._process and self._process.returncode else "ok"
        if self.out_of_time:
            return outcome, (f"The command was ended after {self._duration_s:g} s, as --duration asks.",)
        return "interrupted" if self._signalled else outcome, ()

    def end(self) -> None:
        """Ends the command and its descendants: SIGTERM, then SIGKILL for those that remain."""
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
            _wait_for(family)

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


@contextlib.contextmanager
def _running_on(cpus: Cpus | None) -> Iterator[None]:
    """Pins this thread, for a child to inherit. Pinning the child later would miss the threads that it had started."""
    if not cpus:
        yield
        return
    system, pid = current_system(), os.getpid()
    before = system.affinity(pid)
    if before is None:
        raise BadValueError("--affinity cannot be used here: this system does not let a program choose its CPUs")
    system.set_affinity(pid, cpus)
    try:
        yield
    finally:
        system.set_affinity(pid, before)


def _wait_for(family: set[psutil.Process]) -> None:
    """Waits out the grace period at most. Processes that end leave the set, and new children join it."""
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


def _start_own_group() -> None:
    """Runs in the child, before the command replaces it."""
    os.setpgid(0, 0)
    current_system().die_with_parent()  # SIGKILL is the one signal that we cannot pass on
