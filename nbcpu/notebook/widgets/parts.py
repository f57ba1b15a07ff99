"""Small pieces that every panel is built from. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Callable

import ipywidgets

from nbcpu.views.html import message_html
from nbcpu.views.markup import fragment, paragraph

SHARED = "nbcpu-shared"  # the class of a widget that outlives the views that hold it
CONTROLS = "nbcpu-controls"  # the class of a row of controls, which says so when its kernel has gone


def row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def button(description: str, tooltip: str, action: Callable[[], None], *, main: bool = False) -> ipywidgets.Button:
    made = ipywidgets.Button(
        description=description,
        tooltip=tooltip,
        button_style="primary" if main else "",
        layout={"width": "auto", "min_width": "84px", "flex": "none"},
    )
    made.on_click(lambda _: action())
    return made


def set_visible(widget: ipywidgets.Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def replace_children(box: ipywidgets.Box, children: list[ipywidgets.Widget]) -> None:
    old, box.children = box.children, children
    for child in old:
        discard(child)


def discard(widget: ipywidgets.Widget) -> None:
    """ipywidgets keeps every widget, layout and style for good, unless each is closed."""
    for child in getattr(widget, "children", ()):
        if SHARED not in child._dom_classes:
            discard(child)
    for part in (widget, widget.layout, getattr(widget, "style", None)):
        if part is not None:
            part.close()


def caption(content: str) -> str:
    return content and f'<div style="opacity: 0.75; zoom: 0.92">{content}</div>'


def label(text: str) -> str:
    """Text between `backticks` is code."""
    return fragment(paragraph(text))


def stale_note(changes: list[str], since: str, consequence: str) -> str:
    said = f"The kernel has changed since {since}: {'; '.join(changes)}. {consequence}"
    return message_html(said) if changes else ""
