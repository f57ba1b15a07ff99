"""The panel of a search: rows as they come, then curves, two profiles, Apply and the recipe. Runs in the kernel."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import ipywidgets

from nbcpu.model.tuning import Recipe, Tuning
from nbcpu.notebook.widgets.activity import Activity
from nbcpu.notebook.widgets.applying import apply
from nbcpu.notebook.widgets.panel import Panel
from nbcpu.notebook.widgets.parts import button, row
from nbcpu.notebook.widgets.registry import Registry
from nbcpu.views import html
from nbcpu.views.layout import Slot

if TYPE_CHECKING:
    from nbcpu.api.rerun import Progress


class TuningResult:
    """Part of the view of `%%cputune`, and of a profile's after Tune."""

    def __init__(self, registry: Registry, *, inline: bool) -> None:
        self._inline = inline
        self._activity = Activity(registry.jobs)
        self._verdict, self._plots, self._table = ipywidgets.HTML(), ipywidgets.HTML(), ipywidgets.HTML()
        self._buttons, self._recipe, self._profiles = row(), ipywidgets.HTML(), ipywidgets.HTML()
        parts = [self._verdict, self._plots, self._table, self._buttons, self._activity.box, self._recipe]
        self.box = ipywidgets.VBox([*parts, self._profiles], layout={"margin": "8px 0 0"})

    def show_rows(self, record: Tuning | None) -> None:
        if record:
            self._table.value = html.trials_html(record)

    def finish(self, record: Tuning) -> None:
        parts = html.sections(record, inline=self._inline)
        self._verdict.value, self._plots.value = parts[Slot.OPENING], parts[Slot.PLOTS]
        self._table.value, self._profiles.value = parts[Slot.DETAILS], parts[Slot.COMPARISON]
        self._recipe.value = parts[Slot.RECIPE]
        if not record.improved or record.recipe.jobs:  # each job has a recipe of its own, and none is this kernel
            return
        set_best = functools.partial(apply, record.best.settings, self._activity)
        install = functools.partial(self._install, record.recipe)
        self._activity.buttons = [
            button(
                "Apply best", "Set these in the kernel", lambda: self._activity.start("Applying", set_best), main=True
            ),
        ]
        if record.recipe.env or record.recipe.code:
            self._activity.buttons += [
                button("Install kernel", "Add a kernel that starts with these settings", install)
            ]
        self._buttons.children = self._activity.buttons

    def _install(self, recipe: Recipe) -> None:
        def install() -> None:
            from nbcpu.api.tuning import install_kernel

            folder = install_kernel(recipe, replace=True)
            self._activity.say(f"Installed a tuned kernel in `{folder}`. Choose it under Kernel, Change Kernel.")

        self._activity.start("Installing", install)


class TuningPanel(Panel):
    """`%%cputune` keeps the kernel busy, so no click on a Cancel button would arrive: Interrupt stops it."""

    def __init__(self, shell: Any, *, inline: bool) -> None:
        super().__init__(shell)
        self._result = TuningResult(self.registry, inline=inline)
        self.activity.shows_every_notice = True
        self.activity.start_progress("Copying the cell's inputs")
        self.activity.say("Interrupt the kernel to stop. The results so far are kept.")
        self.fill(self.activity.box, self._result.box, shared_plots=not inline)

    def follow(self, progress: Progress) -> None:
        self.activity.follow(progress)
        self._result.show_rows(progress.tuning)

    def finish(self, record: Tuning) -> None:
        self.activity.stop_progress()
        self.activity.clear()
        self._result.finish(record)
