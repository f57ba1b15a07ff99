"""The threads slider, the wait policy and the affinity. Runs in the kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import ipywidgets

from nbcpu.model.machine import Machine
from nbcpu.model.settings import WAIT_POLICIES, Settings, parse_affinity
from nbcpu.notebook.widgets.parts import label, row, set_visible

_TOOLTIP = "tooltip" if "tooltip" in ipywidgets.IntSlider.class_traits() else "description_tooltip"  # in ipywidgets 7


def _labelled(description: str, tooltip: str) -> dict[str, Any]:
    return {"description": description, _TOOLTIP: tooltip, "style": {"description_width": "initial"}}


def threads_slider(machine: Machine) -> ipywidgets.IntSlider:
    allowed = len(machine.allowed)
    return ipywidgets.IntSlider(
        **_labelled("Threads", "Threads in each pool"),
        value=allowed,
        min=1,
        max=max(allowed, 2),
        continuous_update=False,
        layout={"width": "260px"},
    )


def affinity_box(machine: Machine) -> ipywidgets.Combobox:
    """Empty means as it is. A text in it would hide the other suggestions."""
    allowed = set(machine.allowed)
    nodes = sorted({cpu.node for cpu in machine.cpus if cpu.cpu in allowed and cpu.node is not None})
    return ipywidgets.Combobox(
        **_labelled("Affinity", "The CPUs to run on: 0-3,8, all, physical or node:N"),
        placeholder="0-3,8",
        options=["all", "physical", *(f"node:{node}" for node in nodes if len(nodes) > 1), str(machine.allowed[0])],
        continuous_update=False,
        layout={"width": "190px", "margin": "2px 2px 2px 16px"},
    )


class Controls:
    """A control that was never touched asks for nothing, so that setting stays as the kernel has it."""

    def __init__(self, machine: Machine, on_touch: Callable[[], None]) -> None:
        self._asked = Settings()
        self._showing = False
        self._on_touch = on_touch
        self._threads = threads_slider(machine)
        self._wait = ipywidgets.Dropdown(
            **_labelled("Wait policy", "Whether idle pool threads spin (active) or sleep (passive)"),
            options=WAIT_POLICIES,
            layout={"width": "180px"},
        )
        self._affinity = affinity_box(machine)
        self._variables = ipywidgets.HTML(layout={"margin": "2px 2px 2px 16px"})
        self._allowed = len(machine.allowed)
        for name, control in {"threads": self._threads, "wait": self._wait, "affinity": self._affinity}.items():
            control.observe(lambda change, name=name: self._touch(name, change.new), "value")
        self.box = row(self._threads, self._wait, self._affinity, self._variables)
        self.box.layout.margin = "10px 0 4px"

    def read(self) -> Settings:
        """Raises BadValueError for an affinity that cannot be read."""
        text = (self._asked.affinity or "").strip()
        return dataclasses.replace(self._asked, affinity=parse_affinity(text) if text else None)

    def show(self, asked: Settings, in_force: Settings) -> None:
        self._asked, self._showing = asked, True
        try:
            threads = asked.threads or in_force.threads or self._allowed
            self._threads.max = max(self._threads.max, threads)
            self._threads.value = threads
            self._wait.value = next((wait for wait in (asked.wait, in_force.wait) if wait in WAIT_POLICIES), "default")
            self._affinity.value = asked.affinity or ""
            self._affinity.placeholder = in_force.affinity or self._affinity.placeholder
        finally:
            self._showing = False
        changes = [f"`{name}` unset" if value is None else f"`{name}={value}`" for name, value in asked.env.items()]
        self._variables.value = label("with " + ", ".join(changes)) if changes else ""
        set_visible(self._variables, bool(changes))

    def _touch(self, name: str, value: Any) -> None:
        if not self._showing:
            self._asked = dataclasses.replace(self._asked, **{name: value})
            self._on_touch()
