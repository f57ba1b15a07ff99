"""One HTML page that needs nothing else: no server, no network."""

from __future__ import annotations

from nbcpu.model.profile import Profile
from nbcpu.views import html, plots
from nbcpu.views.markup import escape
from nbcpu.views.words import clean

_STYLE = """
html { color-scheme: light dark }
body { max-width: 1100px; margin: 24px auto; padding: 0 20px; background: #fff; color: #222 }
@media (prefers-color-scheme: dark) { body { background: #111; color: #e4e4e4 } }
"""


def profile_page(record: Profile) -> str:
    return page(
        clean(record.title, 80) or "CPU profile",
        html.verdict_html(record),
        html.findings_html(record.findings),
        plots.profile_frame(record),
        html.details_html(record),
        html.notices_html(record.notices),
    )


def page(title: str, *fragments: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escape(title)} - nbcpu</title><style>{_STYLE}</style></head>\n"
        f"<body>{plots.library_html()}{html.joined(*fragments)}</body></html>\n"
    )
