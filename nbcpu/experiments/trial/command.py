"""Run a whole command as a trial."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
from collections.abc import Iterator

from nbcpu.experiments.errors import describe_exit
from nbcpu.experiments.messages import Fingerprint, Work
from nbcpu.model.profile import Profile
from nbcpu.recording.watch import watch


class CommandRunner:
    """Has the methods of a CellRunner; a command has no inputs or variables, and is sampled from this process."""

    def __init__(self, work: Work) -> None:
        self.error: str | None = None
        self.interrupted = False
        self.profile: Profile | None = None
        self._argv = work.argv
        self._interval_s: float | None = None

    def load(self) -> None:
        pass

    def unload(self) -> None:
        pass

    def start_sampler(self) -> None:
        pass

    def show(self) -> None:
        pass

    def fingerprint(self) -> Fingerprint:
        return {}

    def run(self) -> None:
        try:
            status = self._watch(self._interval_s) if self._interval_s else subprocess.call(self._argv)
            self.error = f"The command {describe_exit(status)}." if status else None
        except OSError as error:
            self.error = f"Cannot run {self._argv[0]}: {error.strerror}."
        except KeyboardInterrupt:
            self.interrupted = True

    @contextlib.contextmanager
    def profiled(self, interval_s: float) -> Iterator[None]:
        self._interval_s = interval_s
        yield
        self._interval_s = None

    def _watch(self, interval_s: float) -> int:
        started: list[subprocess.Popen[bytes]] = []
        self.profile = watch(
            os.getpid(),
            kind="command",
            title=shlex.join(self._argv),
            interval_s=interval_s,
            should_stop=lambda: started[0].poll() is not None,
            launch=lambda: started.append(subprocess.Popen(self._argv)),
        )
        return started[0].wait()
