"""The panel of a profile: verdict, findings, plots, controls, and the runs so far. Runs in the kernel."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ipywidgets

from nbcpu.model.findings import Finding
from nbcpu.model.profile import Profile
from nbcpu.model.settings import Settings
from nbcpu.notebook.cell import UserCell
from nbcpu.notebook.widgets.applying import apply
from nbcpu.notebook.widgets.controls import Controls
from nbcpu.notebook.widgets.jobs import Job, Wait
from nbcpu.notebook.widgets.panel import Panel
from nbcpu.notebook.widgets.parts import button, label, replace_children, row
from nbcpu.notebook.widgets.reruns import FIRST_RUN, Reruns, Run
from nbcpu.notebook.widgets.run_list import RunList
from nbcpu.notebook.widgets.tuning_panel import TuningResult
from nbcpu.views import html
from nbcpu.views.layout import Slot
from nbcpu.views.words import settings_label

if TYPE_CHECKING:
    from nbcpu.api.rerun import Progress


class ProfilePanel(Panel):
    def __init__(
        self,
        shell: Any,
        cell: UserCell,
        asked: Settings,
        record: Profile,
        *,
        inline: bool,
        lead: bool,
        allow_writes: bool,
    ) -> None:
        super().__init__(shell)
        self._inline, self._lead = inline, lead
        self._verdict, self._findings, self._plots = ipywidgets.HTML(), ipywidgets.VBox(), ipywidgets.HTML()
        self._details = ipywidgets.HTML()
        first = Run(FIRST_RUN, asked, record)
        parts = [self._verdict, self._findings, self._plots, self._details]
        # Keeping a function's locals for a later re-run would keep alive what the function has let go.
        self._can_rerun = not (cell.in_function or record.cluster)  # and a copy has no connection to a cluster
        if self._can_rerun:
            self._runs = RunList(first, self._choose)
            self._reruns = Reruns(self.registry, cell, first, self.activity, self._runs.add)
            self._reruns.allow_writes = allow_writes
            self._controls = Controls(record.machine, self._prepare)
            self._controls.show(asked, record.settings)
            self._tuning = ipywidgets.VBox()
            self.activity.buttons = [
                button("Re-run", "Run a copy of the cell with these settings", self._rerun, main=True),
                button("Tune", "Search for the best settings, on copies of the cell", self._tune),
                button("Apply", "Set these in the kernel", self._apply),
            ]
            parts += [self._controls.box, row(*self.activity.buttons), _what_a_click_runs(record)]
            parts += [self.activity.box, self._runs.box, self._tuning]
        self._draw(first)
        self.fill(*parts, shared_plots=not inline)

    def close(self) -> None:
        super().close()
        if self._can_rerun:
            self._reruns.drop_copy()

    def _draw(self, run: Run) -> None:
        record = run.profile
        parts = html.sections(record, lead_with_threads=self._lead, inline=self._inline)
        name = html.message_html(f"Showing {run.label}") if run.name != FIRST_RUN else ""
        self._verdict.value = html.joined(name, parts[Slot.OPENING])
        replace_children(self._findings, [self._finding(run, finding) for finding in record.findings])
        self._plots.value, self._details.value = parts[Slot.PLOTS], parts[Slot.DETAILS]

    def _finding(self, run: Run, finding: Finding) -> ipywidgets.Widget:
        text = ipywidgets.HTML(html.finding_html(finding), layout={"flex": "1 1 0"})
        fix = finding.fix.settings
        if fix is None or not self._can_rerun:
            return text

        def try_it() -> None:
            if not self.activity.busy:
                # The progress bar is under the plots, and may be off the screen.
                trier.description = "Running…"
                self.activity.after_job = lambda: trier.set_trait("description", "Try it")
                self._try(run, fix)

        trier = button("Try it", f"Re-run a copy with {settings_label(fix)}", try_it, main=True)
        return row(text, trier)

    def _choose(self, run: Run) -> None:
        self._draw(run)
        self._controls.show(run.asked, run.profile.settings)

    def _prepare(self) -> None:
        """A touched control means that a re-run is likely. Any trouble shows when it comes."""
        if not self.activity.busy:
            self.registry.jobs.submit(Job(lambda: self._reruns.prepare(self._controls.read()), lambda error: None))

    def _try(self, run: Run, fix: Settings) -> None:
        named = {name: value for name in ("threads", "wait", "affinity") if (value := getattr(fix, name))}
        asked = dataclasses.replace(run.asked, env=run.asked.env | fix.env, **named)
        self._controls.show(asked, run.profile.settings)
        self._rerun()

    def _rerun(self) -> None:
        self._start_on_copy(lambda: self._reruns.begin(self._controls.read()), self._rerun)

    def _tune(self) -> None:
        self._start_on_copy(self._begin_tuning, self._tune)

    def _apply(self) -> None:
        self.activity.start("Applying", lambda: apply(self._controls.read(), self.activity))

    def _begin_tuning(self) -> Wait:
        from nbcpu.api.tuning import TuneRequest

        copy = self._reruns.copy()
        copy.take()
        result = TuningResult(self.registry, inline=self._inline)
        replace_children(self._tuning, [result.box])

        def follow(progress: Progress) -> None:
            self.activity.follow(progress)
            result.show_rows(progress.tuning)

        def wait(cancel: threading.Event) -> None:
            request = TuneRequest(env=self._reruns.first.asked.env)
            result.finish(copy.tune(request, on_progress=follow, cancel=cancel)._record)

        return wait

    def _start_on_copy(self, begin: Callable[[], Wait], again: Callable[[], None]) -> None:
        def allow_writes() -> None:
            self._reruns.allow_writes = True
            again()

        def accept_risk() -> None:
            self._reruns.accepts_risk = True
            again()

        def run_in_place() -> None:
            self.activity.start("Running in the kernel", lambda: self._reruns.run_in_place(self._controls.read()))

        def offer_a_way_on(error: BaseException) -> None:
            from nbcpu.api.rerun import UncopyableError, UnguardedError, WriteRefusedError

            if self._reruns.baseline is None:
                self._reruns.drop_copy()  # the next try must see what the user mends meanwhile
            if isinstance(error, WriteRefusedError):
                self.activity.offer("Allow writes", "Let re-runs of this cell change existing files", allow_writes)
            elif isinstance(error, UnguardedError):
                self.activity.offer("Run anyway", "Re-run this cell although it may change your files", accept_risk)
            elif isinstance(error, UncopyableError) and self._reruns.can_run_in_place:
                self.activity.say(
                    "The cell can run again in this kernel, with the threads and affinity above. "
                    "That changes your variables and files as running the cell does, and cannot try a wait policy."
                )
                self.activity.offer("Run in place", "Run the cell again, on the kernel's own variables", run_in_place)

        self.activity.start("Copying the cell's inputs", begin, offer_a_way_on)


def _what_a_click_runs(record: Profile) -> ipywidgets.HTML:
    from nbcpu.api.tuning import TuneRequest, most_runs

    text = (
        f"Re-run runs a copy of this cell at most twice, and Tune at most {most_runs(TuneRequest(), record.machine)} "
        "times. What it does to a network service, it does each time."
    )
    return ipywidgets.HTML(f'<div style="opacity: 0.7; zoom: 0.9">{label(text)}</div>')
