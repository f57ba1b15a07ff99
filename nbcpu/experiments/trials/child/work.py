"""What a trial needs of the thing that it runs. Runs in a trial."""

from __future__ import annotations

import contextlib

from nbcpu.experiments.trials.messages import Fingerprint
from nbcpu.model.profile import Profile


class WorkRunner:
    """A trial calls `unload`, `load`, then `run` within `measured`, then `show`. Only `run` is timed."""

    interval_s: float | None = None  # set before a run that is to be profiled
    # What came of the last run:
    error: str | None = None
    interrupted = False
    profile: Profile | None = None

    def load(self) -> None:
        """Put fresh inputs in place."""

    def unload(self) -> None:
        """Let go of the inputs and the results."""

    def start_sampler(self) -> None:
        """Ahead of a profiled run, so that it can begin at once."""

    def measured(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def run(self) -> None:
        """Never raises. SIGINT interrupts it."""
        raise NotImplementedError

    def show(self) -> None:
        """Print the traceback, or the last value, as the notebook would."""

    def fingerprint(self) -> Fingerprint:
        return {}
