"""What every panel has: a box, a place among the live panels, and a static copy to hide. Runs in the kernel."""

from __future__ import annotations

from typing import Any

import ipywidgets

from nbcpu.notebook.widgets.activity import Activity
from nbcpu.notebook.widgets.parts import discard
from nbcpu.notebook.widgets.registry import registry_in

# A widget's HTML has the line height and margins of a one-line control.
_STYLE = """
.nbcpu-panel .widget-html, .nbcpu-panel .widget-html-content { line-height: normal; min-width: 0 }
.nbcpu-panel .widget-html { margin-top: 0; margin-bottom: 0 }
.nbcpu-panel, .nbcpu-panel .widget-box { overflow: visible }
.nbcpu-panel .jupyter-button { border-radius: 3px }
.nbcpu-panel .widget-toggle-buttons { display: flex; align-items: center }
.nbcpu-panel .widget-toggle-buttons > .widget-label { flex: none; margin: 0 8px 0 0 }
"""


class Panel:
    def __init__(self, shell: Any) -> None:
        self.registry = registry_in(shell)
        self.activity = Activity(self.registry.jobs)
        self.box = ipywidgets.VBox(layout={"max_width": "1100px"}).add_class("nbcpu-panel")
        self._style = ipywidgets.HTML(f"<style>{_STYLE}</style>", layout={"display": "none"})

    def fill(self, *children: ipywidgets.Widget, shared_plots: bool = False) -> None:
        self.box.children = [self._style, *([self.registry.library] if shared_plots else []), *children]
        self.registry.add(self)

    def hide(self, name: str) -> None:
        """Hide the page's elements of this class for as long as the panel is on the page."""
        self._style.value += f"<style>.{name} {{ display: none }}</style>"

    def close(self) -> None:
        self.activity.cancel()
        for part in (self.box, self._style, self.activity.box):
            discard(part)
