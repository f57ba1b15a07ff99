"""The runs of one cell under other settings, and the copy of its inputs that they share. Runs in the kernel."""

from __future__ import annotations

import dataclasses
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from IPython.utils.capture import capture_output

from nbcpu.cells import run_to_end
from nbcpu.model.errors import NbcpuError
from nbcpu.model.profile import Profile
from nbcpu.model.settings import Settings
from nbcpu.notebook.cell import UserCell
from nbcpu.notebook.recorded import run_recorded
from nbcpu.notebook.widgets.activity import Activity
from nbcpu.notebook.widgets.jobs import Wait
from nbcpu.notebook.widgets.registry import Registry
from nbcpu.views.words import settings_label

if TYPE_CHECKING:
    from nbcpu.api.rerun import CellCopy

FIRST_RUN, BASELINE = "First run", "Baseline"


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    asked: Settings
    profile: Profile

    @property
    def label(self) -> str:
        return f"{self.name}: {settings_label(self.asked, 'the settings of the kernel')}"


class Reruns:
    """Only runs of one copy are compared, so each copy begins with a baseline: the first run's settings, again."""

    def __init__(
        self, registry: Registry, cell: UserCell, first: Run, activity: Activity, on_runs: Callable[[list[Run]], None]
    ) -> None:
        self.first = first
        self.baseline: Run | None = None
        self.allow_writes = self.accepts_risk = False
        self._registry, self._cell, self._activity, self._on_runs = registry, cell, activity, on_runs
        self._copy: CellCopy | None = None
        self._count = 0

    @property
    def can_run_in_place(self) -> bool:
        return not self._cell.awaits  # a click has no cell of its own in which to await

    def copy(self) -> CellCopy:
        """On the main thread, whose OpenMP pool size is the one that the cell had."""
        self._copy = self._copy or self._cell.copy(allow_writes=False, first=self.first.profile)
        if self.allow_writes:
            self._copy.allow_writes()
        if self.accepts_risk:
            self._copy.accept_risk()
        self._registry.use_copy(self)
        return self._copy

    def prepare(self, asked: Settings) -> None:
        self.copy().prepare(asked if self.baseline else self.first.asked)

    def begin(self, asked: Settings) -> Wait:
        copy = self.copy()
        copy.take()

        def wait(cancel: threading.Event) -> None:
            from nbcpu.api.rerun import RerunError

            done = []  # drawn together at the end: a browser on this machine would draw beside the second run
            try:
                if self.baseline is None:
                    profile = self._run(copy, self.first.asked, BASELINE, cancel)
                    self.baseline = Run(BASELINE, self.first.asked, profile)
                    done.append(self.baseline)
                if not done or asked != self.first.asked:
                    done.append(self._number("Run", asked, self._run(copy, asked, f"Run {self._count + 1}", cancel)))
            except RerunError as error:
                if error.profile and self.baseline:
                    done.append(self._number("Run", asked, error.profile._record))
                raise
            finally:
                if done:
                    self._on_runs(done)

        return wait

    def run_in_place(self, asked: Settings) -> None:
        live = dataclasses.replace(asked, wait=None, env={})
        with capture_output() as captured:
            recorded = run_to_end(run_recorded(self._cell, live, self.first.profile.interval_s))
        self._activity.print(captured.stdout + captured.stderr)
        for line in recorded.failures:
            self._activity.say(line, problem=True)
        if recorded.profile:
            self._on_runs([self._number("In place", live, recorded.profile._record)])
        if recorded.ending.outcome == "interrupted":
            raise KeyboardInterrupt
        if error := recorded.ending.error:
            self._activity.print("".join(traceback.format_exception(error)))
            raise NbcpuError(f"the cell raised {type(error).__name__}: {error}")

    def rest(self) -> None:
        if self._copy:
            self._copy.rest()

    def drop_copy(self) -> None:
        copy, self._copy, self.baseline = self._copy, None, None
        self._registry.forget_copy(self)
        if copy:
            copy.close()

    def _run(self, copy: CellCopy, asked: Settings, name: str, cancel: threading.Event) -> Profile:
        self._activity.forget_output()
        return copy.run(
            asked,
            interval_s=self.first.profile.interval_s,
            on_progress=lambda progress: self._activity.count_down(progress, f"{name}: "),
            on_output=lambda _, text: self._activity.print(text),
            cancel=cancel,
        )._record

    def _number(self, kind: str, asked: Settings, profile: Profile) -> Run:
        self._count += 1
        return Run(f"{kind} {self._count}", asked, profile)
