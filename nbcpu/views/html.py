"""The HTML of each part of a view. A fragment brings its own style, and takes its colours from the page."""

from __future__ import annotations

from collections.abc import Sequence

from nbcpu.model.findings import Finding
from nbcpu.model.profile import Profile
from nbcpu.model.threads import ThreadReport
from nbcpu.model.tuning import Recipe, Tuning
from nbcpu.views import tables, verdict
from nbcpu.views.comparisons import Runs, runs_table, trials_table
from nbcpu.views.machine import report_facts, run_facts
from nbcpu.views.markup import asset, code_block, escape, facts, folded, fragment, grid, paragraph, prose, titled
from nbcpu.views.recipe import recipe_blocks
from nbcpu.views.words import clean, evidence_label, finding_name

_SIGNS = {"ok": "✓", "note": "i", "problem": "!"}  # so that colour is never the only sign


def joined(*fragments: str) -> str:
    """Fragments for one document, which needs the style once."""
    style = f"<style>{asset('style.css')}</style>"
    return style + "".join(piece.replace(style, "") for piece in fragments)


def verdict_html(profile: Profile) -> str:
    title = f'<p class="dim"><code>{escape(clean(profile.title, 300))}</code></p>' if profile.title else ""
    opening = _opening(verdict.profile_verdict(profile), verdict.profile_figures(profile))
    return fragment(title, opening, paragraph(verdict.cpu_account(profile), "dim"))


def finding_html(finding: Finding) -> str:
    return fragment(_finding(finding))


def findings_html(findings: Sequence[Finding]) -> str:
    return fragment(*map(_finding, findings))


def notices_html(notices: Sequence[str]) -> str:
    return fragment(_notices(notices))


def message_html(text: str, severity: str = "note") -> str:
    return fragment(_card(severity, "".join(map(paragraph, text.split("\n")))))


def code_html(title: str, code: str) -> str:
    return fragment(titled(title, code_block(code)))


def pool_use_html(profile: Profile) -> str:
    return fragment(_titled(tables.pool_use_table(profile)), _titled(tables.threads_table(profile)))


def details_html(profile: Profile, lead_with_threads: bool = False) -> str:
    """The tables under the plots. A healthy run has them folded away."""
    if verdict.is_brief(profile):
        return ""
    troubled = bool(verdict.problems_of(profile))
    more = [tables.profile_pools_table(profile), tables.libraries_table(profile)]
    if not lead_with_threads:
        more.insert(0, tables.threads_table(profile))
    machines = [titled("Machine", facts(run_facts(host))) for host in verdict.hosts_of(profile)]
    return fragment(
        _titled(tables.hosts_table(profile)),
        folded("Lines", grid(tables.lines_table(profile)), opened=troubled) if profile.lines else "",
        folded("Threads, pools, libraries and machine", "".join([*map(_titled, more), *machines])),
    )


def threads_html(report: ThreadReport) -> str:
    pieces = [_card("note", "".join(map(paragraph, report.changes)))]
    if check := report.check:
        outcome = "<b>Check passed.</b>" if check.passed else "<b>Check failed.</b>"
        pieces.append(_card("ok" if check.passed else "problem", f"<p>{outcome} {prose(check.message)}</p>"))
    return fragment(
        *pieces,
        *map(_finding, report.findings),
        _titled(tables.pools_table(report.pools)) or titled("Pools", paragraph("No thread pool is loaded.", "dim")),
        _titled(tables.owners_table(report.threads)),
        folded("Each thread", grid(tables.each_thread_table(report.threads))),
        titled("Machine", facts(report_facts(report))),
        _notices(report.notices),
    )


def runs_html(runs: Runs, baseline: int = 0, chosen: int | None = None) -> str:
    return fragment(_titled(runs_table(runs, baseline, chosen)))


def tuning_verdict_html(tuning: Tuning) -> str:
    opening = _opening(verdict.tuning_verdict(tuning), verdict.tuning_figures(tuning))
    return fragment(opening, _card("note", "".join(map(paragraph, tuning.notices))))


def trials_html(tuning: Tuning) -> str:
    return fragment(_titled(trials_table(tuning)))


def recipe_html(recipe: Recipe) -> str:
    blocks = enumerate(recipe_blocks(recipe))
    return fragment(
        *(folded(f"Recipe: {title}", code_block(code), opened=not index) for index, (title, code) in blocks)
    )


def _titled(table: tables.Table) -> str:
    return titled(table.title, grid(table))


def _card(severity: str, content: str) -> str:
    return f'<div class="card {severity if severity in _SIGNS else "note"}">{content}</div>' if content else ""


def _opening(said: verdict.Verdict, figures: list[verdict.Figure]) -> str:
    sign = f'<span class="sign" aria-hidden="true">{_SIGNS[said.severity]}</span> '
    shown = "".join(f'<div><b>{escape(f.value)}</b> <span class="dim">{escape(f.label)}</span></div>' for f in figures)
    return f'<p class="verdict {said.severity}">{sign}{prose(said.sentence)}</p><div class="figures">{shown}</div>'


def _finding(finding: Finding) -> str:
    rest = finding.message[len(finding.headline) :]
    fix = f"<p><b>Fix:</b> {prose(finding.fix.text)}</p>" if finding.fix.text else ""
    evidence = filter(
        None, [f"{finding.severity}: {finding_name(finding)}", evidence_label(finding.evidence, finding.cost_s)]
    )
    content = f"<p><b>{prose(finding.headline)}</b>{prose(rest)}</p>{fix}{paragraph(' · '.join(evidence), 'dim')}"
    return _card(finding.severity, content)


def _notices(notices: Sequence[str]) -> str:
    return "".join(paragraph(f"Notice: {notice}", "dim") for notice in notices)
