"""The runs so far, side by side, the choice of the one to show, and its comparison with another. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets

from nbcpu.notebook.widgets.parts import row, set_visible
from nbcpu.notebook.widgets.reruns import Run
from nbcpu.views.comparisons import runs_table
from nbcpu.views.html import comparison_html, joined, message_html, table_html
from nbcpu.views.tables import Table
from nbcpu.views.terminal import Terminal

_MOST_RUNS = 16
_NOTHING = "nothing"


class RunList:
    """`on_show` also learns whether the user chose the run. `on_change` follows every choice of the user's."""

    def __init__(self, first: Run, on_show: Callable[[Run, bool], None], on_change: Callable[[], None]) -> None:
        self.shown = first
        self._runs, self._on_show, self._on_change = [first], on_show, on_change
        self._other: Run | None = first  # what the shown run is compared with
        self._filling = False
        self._table, self._comparison = ipywidgets.HTML(), ipywidgets.HTML()
        style = {"description_width": "initial"}
        self._chooser = ipywidgets.ToggleButtons(description="Show", style=style | {"button_width": "auto"})
        self._against = ipywidgets.Dropdown(description="Compare with", style=style, layout={"width": "220px"})
        self._chooser.observe(self._picked, "index")
        self._against.observe(self._picked_other, "value")
        self.box = ipywidgets.VBox([self._table, row(self._chooser, self._against), self._comparison])
        set_visible(self.box, False)

    def add(self, runs: list[Run]) -> None:
        self._runs += runs
        while len(self._runs) > _MOST_RUNS:
            baselines = {run.baseline for run in self._runs}
            self._runs.remove(next(run for run in self._runs[1:] if run not in baselines))
        if self._other and self._other not in self._runs:
            self._other = self._runs[0]
        self._show(runs[-1], chosen=False)
        set_visible(self.box, True)

    def still(self) -> tuple[str, str]:
        """The HTML and the text for the saved notebook. Of a first run alone, nothing."""
        if not self._runs[1:]:
            return "", ""
        table = self._rows()
        html = joined(table_html(table), self._remarks(), self._compared(interactive=False))
        return html, "\n\n" + "\n".join(Terminal(False, 120).table(table))

    def _picked(self, change: Any) -> None:
        if not self._filling and change.new is not None:
            self._show(self._runs[change.new], chosen=True)
            self._on_change()

    def _picked_other(self, change: Any) -> None:
        if not self._filling:
            self._other = next((run for run in self._runs if run.name == change.new), None)
            self._comparison.value = self._compared(interactive=True)
            self._on_change()

    def _show(self, run: Run, *, chosen: bool) -> None:
        self.shown, names = run, tuple(other.name for other in self._runs)
        self._filling = True
        try:
            with self._chooser.hold_sync(), self._against.hold_sync():
                self._chooser.options, self._against.options = names, (*names, _NOTHING)
                self._chooser.index = self._runs.index(run)
                self._against.value = self._other.name if self._other else _NOTHING
        finally:
            self._filling = False
        self._on_show(run, chosen)
        self._table.value = joined(table_html(self._rows()), self._remarks())
        self._comparison.value = self._compared(interactive=True)

    def _rows(self) -> Table:
        against = [self._runs.index(run.baseline) if run.baseline else None for run in self._runs]
        return runs_table([(run.name, run.profile) for run in self._runs], against, self._runs.index(self.shown))

    def _remarks(self) -> str:
        """What is amiss with its baseline bears on the shown run's changes."""
        baseline, said = self.shown.baseline, {*self._runs[0].profile.notices, *self.shown.profile.notices}
        return message_html("\n".join(n for n in baseline.profile.notices if n not in said)) if baseline else ""

    def _compared(self, *, interactive: bool) -> str:
        if self._other in (None, self.shown):
            return ""
        before, after = sorted((self._other or self.shown, self.shown), key=self._runs.index)
        return comparison_html(before.profile, after.profile, (before.name, after.name), interactive=interactive)
