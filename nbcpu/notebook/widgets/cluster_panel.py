"""The panel of `%%cputune --cluster`: the click that allows it, its progress and its result. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets

from nbcpu.api.tuning import Progress, Tuning
from nbcpu.notebook.widgets.panel import Panel
from nbcpu.notebook.widgets.parts import CONTROLS, button, label, row
from nbcpu.views import html

Search = Callable[[Callable[[Progress], None]], Tuning]


class ClusterTuningPanel(Panel):
    """The search keeps the kernel busy, as the cell runs in it, so it has no Cancel button: Interrupt stops it."""

    def __init__(self, shell: Any, *, inline: bool) -> None:
        super().__init__(shell)
        self._inline, self._question, self._result = inline, ipywidgets.VBox(), ipywidgets.HTML()
        self.fill(self._question, self.activity.box, self._result, shared_plots=not inline)

    def ask_first(self, risk: str, search: Search) -> None:
        def begin() -> None:
            self.run(search)

        tune = button(
            "Tune", "Run this cell many times on the cluster", lambda: self.activity.start("Starting", begin), main=True
        )
        self.activity.buttons = [tune]
        self._question.children = [ipywidgets.HTML(label(risk)), row(tune).add_class(CONTROLS)]

    def run(self, search: Search) -> Tuning:
        self.activity.start_progress("Reaching the workers")
        self.activity.say("Interrupt the kernel to stop. The results so far are kept.")
        try:
            tuning = search(self.activity.follow)
        finally:
            self.activity.stop_progress()
            self.activity.clear()
        self._result.value = html.joined(*html.sections(tuning._record, inline=self._inline).values())
        return tuning
