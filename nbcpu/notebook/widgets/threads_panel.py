"""The panel of `%threads`: the report, and controls that set pools and affinity. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets

from nbcpu.api.threads import Threads, reset_threads, set_threads, threads
from nbcpu.model.cpus import format_cpus
from nbcpu.model.settings import parse_affinity
from nbcpu.model.threads import ThreadReport
from nbcpu.notebook.interrupts import InterruptHold
from nbcpu.notebook.widgets.controls import affinity_box, threads_slider
from nbcpu.notebook.widgets.jobs import Job
from nbcpu.notebook.widgets.panel import Panel
from nbcpu.notebook.widgets.parts import button, row
from nbcpu.views.html import threads_html


class ThreadsPanel(Panel):
    def __init__(self, shell: Any, record: ThreadReport) -> None:
        super().__init__(shell)
        self._showing = False
        self._report = ipywidgets.HTML()
        self._threads = threads_slider(record.machine)
        self._affinity = affinity_box(record.machine)
        self._show(record)
        self._threads.observe(lambda change: self._touch(lambda: set_threads(threads=change.new)), "value")
        self._affinity.observe(lambda change: self._move_to(change.new), "value")
        self.activity.buttons = [
            button("Refresh", "Read the pools and threads again", lambda: self._start("Reading", threads)),
            button("Reset", "Undo what was set", lambda: self._touch(reset_threads)),
            button("Check", "Does a heavy parallel product reach every allowed core?", self._check),
        ]
        self.fill(row(self._threads, self._affinity, *self.activity.buttons), self.activity.box, self._report)

    def _check(self) -> None:
        self._start("Running a parallel product", lambda: threads(check=True))

    def _move_to(self, text: str) -> None:
        if text.strip():
            self._touch(lambda: set_threads(affinity=parse_affinity(text)))

    def _start(self, doing: str, read: Callable[[], Threads]) -> None:
        self.activity.start(doing, lambda: self._show(read()._record))

    def _touch(self, change: Callable[[], Threads]) -> None:
        """Every change is queued, however quickly they come: the last one must be the one in force."""

        def begin() -> None:
            self.activity.clear()
            with InterruptHold():
                record = change()._record
            self._show(record)

        if not self._showing:
            self.registry.jobs.submit(Job(begin, self.activity.explain))

    def _show(self, record: ThreadReport) -> None:
        self._report.value = threads_html(record)
        sizes = [pool.threads for pool in record.pools if pool.settable and pool.threads]
        main = next((thread.affinity for thread in record.threads if thread.owner == "main"), None)
        self._showing = True
        try:
            if sizes:
                self._threads.max = max(self._threads.max, *sizes)
                self._threads.value = max(sizes)
            self._affinity.value = ""
            self._affinity.placeholder = format_cpus(main or record.machine.allowed)
        finally:
            self._showing = False
