"""Apply: set what can be set live, and give the exact lines for the rest. Runs in the kernel."""

from __future__ import annotations

import dataclasses

from nbcpu.api.threads import set_threads
from nbcpu.model.settings import Settings
from nbcpu.model.tuning import Recipe
from nbcpu.notebook.interrupts import InterruptHold
from nbcpu.notebook.widgets.activity import Activity
from nbcpu.views.html import recipe_html
from nbcpu.views.words import settings_label


def apply(settings: Settings, activity: Activity) -> None:
    """On the main thread."""
    from nbcpu.api.rerun import lines_for

    if settings.threads or settings.affinity:
        with InterruptHold():
            changes = set_threads(settings.threads, settings.affinity)._record.changes
        activity.say("\n".join([*changes, "`%threads --reset` undoes this."]))
    if settings.needs_new_process:
        rest = Settings(wait=settings.wait, env=settings.env)
        activity.say(
            f"Not applied: {settings_label(rest)}. Libraries read that once, when they load, "
            "so restart the kernel and use one of these."
        )
        activity.show(recipe_html(lines_for(rest)))
    if settings.params:
        activity.say("Apply changes none of your variables. Set these yourself:")
        activity.show(recipe_html(Recipe(params=settings.params)))
    if dataclasses.replace(settings, jobs=1) == Settings():
        activity.say("Nothing to apply: these are the kernel's own settings.")
