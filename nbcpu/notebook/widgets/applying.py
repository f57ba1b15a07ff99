"""Apply: set what can be set live, and give the exact lines for the rest. Runs in the kernel."""

from __future__ import annotations

from nbcpu.api.rerun import lines_for
from nbcpu.api.threads import set_threads
from nbcpu.model.settings import Settings
from nbcpu.model.tuning import Recipe
from nbcpu.notebook.interrupts import InterruptHold
from nbcpu.notebook.widgets.activity import Activity
from nbcpu.notebook.widgets.registry import Registry
from nbcpu.views.html import recipe_html
from nbcpu.views.words import settings_label


def apply(settings: Settings, activity: Activity, registry: Registry) -> None:
    """On the main thread. What it says is taken down when the kernel next changes."""
    before = after = registry.refresh()
    needed = before.lacking(settings)
    if needed.threads or needed.affinity or needed.wait:
        with InterruptHold():
            changes = set_threads(needed.threads, needed.affinity, needed.wait)._record.changes
        after = registry.refresh()
        activity.say("\n".join([*changes, *["`%threads --reset` undoes this."] * bool(after.changes_since(before))]))
    elif not (needed.env or needed.params):
        activity.say(f"Nothing to apply: the kernel already has {settings_label(before.in_force, 'these settings')}.")
    rest = after.lacking(Settings(wait=needed.wait, env=needed.env))
    if rest.needs_new_process:
        activity.say(
            f"Needs a restart: {settings_label(rest)}. Libraries read that once, when they load, "
            "so restart the kernel and use one of these."
        )
        activity.show(recipe_html(lines_for(rest)))
    if settings.params:
        activity.say("Apply changes none of your variables. Set these yourself:")
        activity.show(recipe_html(Recipe(params=settings.params)))
    activity.is_about = after
