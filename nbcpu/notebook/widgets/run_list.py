"""The runs so far, side by side, and the choice of the one to show. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets

from nbcpu.notebook.widgets.parts import set_visible
from nbcpu.notebook.widgets.reruns import BASELINE, Run
from nbcpu.views.html import joined, message_html, runs_html

_MOST_RUNS = 16


class RunList:
    def __init__(self, first: Run, on_choice: Callable[[Run], None]) -> None:
        self._runs, self._chosen, self._on_choice = [first], first, on_choice
        self._filling = False
        self._table = ipywidgets.HTML()
        self._chooser = ipywidgets.ToggleButtons(
            description="Show", style={"description_width": "initial", "button_width": "auto"}
        )
        self._chooser.observe(self._picked, "index")
        self.box = ipywidgets.VBox([self._table, self._chooser])
        set_visible(self.box, False)

    def add(self, runs: list[Run]) -> None:
        if runs[0].name == BASELINE:
            del self._runs[1:]  # they ran on another copy
        elif len(self._runs) >= _MOST_RUNS:
            del self._runs[2]
        self._runs += runs
        self._choose(runs[-1])
        self._filling = True
        try:
            self._chooser.options = [other.name for other in self._runs]
            self._chooser.index = len(self._runs) - 1
        finally:
            self._filling = False
        set_visible(self.box, True)

    def _picked(self, change: Any) -> None:
        if not self._filling and change.new is not None:
            self._choose(self._runs[change.new])

    def _choose(self, run: Run) -> None:
        self._on_choice(run)
        baseline = next((other for other in self._runs if other.name == BASELINE), None)
        rows = [(other.name, other.profile) for other in self._runs]
        table = runs_html(rows, self._runs.index(baseline) if baseline else 0, self._runs.index(run))
        # What is amiss with the baseline bears on every comparison, whichever run is shown.
        said = {*self._runs[0].profile.notices, *(run.profile.notices if run is not baseline else ())}
        remarks = [notice for notice in baseline.profile.notices if notice not in said] if baseline else []
        self._table.value = joined(table, message_html("\n".join(remarks)))
