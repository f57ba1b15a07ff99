"""Which view a front end gets: text in a terminal, else widgets with a still copy that a saved notebook keeps."""

from __future__ import annotations

import os
import shutil
import sys
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, cast

from IPython.display import publish_display_data

from nbcpu.model.profile import Profile
from nbcpu.model.settings import Settings
from nbcpu.model.threads import ThreadReport
from nbcpu.notebook.call import Call
from nbcpu.notebook.cell import UserCell
from nbcpu.views import text
from nbcpu.views.bundle import static_bundle

if TYPE_CHECKING:
    from nbcpu.notebook.widgets.panel import Panel

Mode = Literal["terminal", "static", "inline", "shared"]  # the last two: BokehJS in each plot, or once for all

_WIDGET = "application/vnd.jupyter.widget-view+json"
# In its place, a reopened notebook would say "Error displaying widget".
_HIDE_DEAD_WIDGET = """<style>
.jp-OutputArea-child:has(.jupyter-widgets):not(:has(.nbcpu-panel)):has(+ * .%s) { display: none }
</style>"""


def view_mode(call: Call) -> Mode:
    if getattr(call.shell, "kernel", None) is None:
        return "terminal"
    if call.was_unloaded:
        return "static"
    forced = os.environ.get("NBCPU_VIEW", "").strip().lower()
    if forced in ("inline", "static"):
        return cast(Mode, forced)
    if forced:
        call.warn(f"NBCPU_VIEW must be inline or static, so {forced!r} is passed over.")
    return "inline" if _in_colab() else "shared"


def show_profile(call: Call, cell: UserCell, asked: Settings, record: Profile) -> None:
    mode, lead = view_mode(call), call.magic == "%%threads"
    if mode == "terminal":
        print_text(text.profile_text, record, lead_with_threads=lead)
        return

    def panel() -> Panel:
        from nbcpu.notebook.widgets.profile_panel import ProfilePanel

        inline, allow_writes = mode == "inline", "--allow-writes" in call.flags
        return ProfilePanel(call.shell, cell, asked, record, inline=inline, lead=lead, allow_writes=allow_writes)

    _show(call, mode, panel, static_bundle(record, lead_with_threads=lead))


def show_threads(call: Call, record: ThreadReport) -> None:
    mode = view_mode(call)
    if mode == "terminal":
        print_text(text.threads_text, record)
        return

    def panel() -> Panel:
        from nbcpu.notebook.widgets.threads_panel import ThreadsPanel

        return ThreadsPanel(call.shell, record)

    _show(call, mode, panel, static_bundle(record))


def print_text(render: Callable[..., str], record: object, **options: Any) -> None:
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    report = render(record, color=color, width=min(shutil.get_terminal_size((100, 24)).columns, 120), **options)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(report.encode(encoding, "replace").decode(encoding))


def publish_live(panel: Panel, still: dict[str, str] | None = None) -> None:
    view = {"version_major": 2, "version_minor": 0, "model_id": panel.box.model_id}
    publish_display_data({"text/plain": "", **(still or {}), _WIDGET: view})


def publish_still(still: dict[str, str], behind: Panel | None) -> None:
    """A live panel hides its still copy. Where the panel is gone, as in a reopened notebook, the copy shows."""
    if behind:
        name = f"nbcpu-still-{uuid.uuid4().hex[:12]}"
        behind.hide(name)
        still = still | {"text/html": f'<div class="{name}">{_HIDE_DEAD_WIDGET % name}{still["text/html"]}</div>'}
    publish_display_data(still)


def _show(call: Call, mode: Mode, make_panel: Callable[[], Panel], still: dict[str, str]) -> None:
    panel = None
    if mode != "static":
        with call.surviving("the controls could not be shown"):
            panel = make_panel()
    if panel and _in_colab():
        publish_live(panel, still)  # no output can hide another there, and Colab keeps widgets in the notebook
        return
    if panel:
        publish_live(panel)
    publish_still(still, panel)


def _in_colab() -> bool:
    return "google.colab" in sys.modules
