"""Run a whole command, and sample it from here. Runs in a trial."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess

from nbcpu.experiments.errors import describe_exit
from nbcpu.experiments.trials.child.work import WorkRunner
from nbcpu.experiments.trials.messages import Work
from nbcpu.recording.sampler.watch import watch


class CommandRunner(WorkRunner):
    def __init__(self, work: Work) -> None:
        self._argv = work.argv

    def run(self) -> None:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            status = self._watch(self.interval_s) if self.interval_s else subprocess.call(self._argv)
            self.error = f"The command {describe_exit(status)}." if status else None
        except OSError as error:
            self.error = f"Cannot run {self._argv[0]}: {error.strerror}."
        except KeyboardInterrupt:
            self.interrupted = True
        finally:
            signal.signal(signal.SIGINT, previous)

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
