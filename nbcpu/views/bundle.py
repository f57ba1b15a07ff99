"""What a notebook keeps of a result: text and a picture, with no script and no widget."""

from __future__ import annotations

import base64

from nbcpu.model.profile import Profile
from nbcpu.model.threads import ThreadReport
from nbcpu.model.tuning import Tuning
from nbcpu.views import html, png, text
from nbcpu.views.comparisons import runs_of
from nbcpu.views.markup import fragment, picture


def static_bundle(record: Profile | ThreadReport | Tuning, *, lead_with_threads: bool = False) -> dict[str, str]:
    """A front end shows one type of the bundle, so the HTML holds both the text and the picture."""
    if isinstance(record, ThreadReport):
        return {"text/plain": text.threads_text(record), "text/html": html.threads_html(record)}
    if isinstance(record, Tuning):
        plain, still = text.tuning_text(record), png.tuning_png(record)
        before = [html.tuning_verdict_html(record)]
        after = [html.trials_html(record)]
        if record.improved:
            after += [html.runs_html(runs_of(record)), html.recipe_html(record.recipe)]
    else:
        plain, still = text.profile_text(record, lead_with_threads=lead_with_threads), png.profile_png(record)
        before = [html.pool_use_html(record)] if lead_with_threads else []
        before += [html.verdict_html(record), html.findings_html(record.findings)]
        after = [html.details_html(record, lead_with_threads), html.notices_html(record.notices)]
    if not still:
        return {"text/plain": plain, "text/html": html.joined(*before, *after)}
    return {
        "text/plain": plain,
        "text/html": html.joined(*before, fragment(picture(still, "Plots of the figures above")), *after),
        "image/png": base64.b64encode(still).decode(),
    }
