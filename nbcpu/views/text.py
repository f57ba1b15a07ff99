"""Reports for a terminal, and the text of a notebook's outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nbcpu.model.cpus import format_cpus
from nbcpu.model.findings import Finding
from nbcpu.model.profile import SHORTEST_RATE_S, Core, Profile
from nbcpu.model.threads import ThreadReport
from nbcpu.model.tuning import Tuning
from nbcpu.views import tables, verdict
from nbcpu.views.comparisons import runs_of, runs_table, trials_table
from nbcpu.views.machine import report_facts
from nbcpu.views.recipe import recipe_blocks
from nbcpu.views.terminal import Terminal, level
from nbcpu.views.words import UNKNOWN, clean, evidence_label, finding_name, percent, settings_flags, share

_MOST_LONG_BARS = 32  # beyond it a core's bar is one character
_CORES_A_LINE = 32
_TRYING = {"cell": "%%cpuprofile {}", "command": "nbcpu run {} -- ..."}


def plain_text(record: Profile | ThreadReport | Tuning) -> str:
    if isinstance(record, Profile):
        return profile_text(record)
    return tuning_text(record) if isinstance(record, Tuning) else threads_text(record)


def profile_text(record: Profile, *, color: bool = False, width: int = 100, lead_with_threads: bool = False) -> str:
    out = Terminal(color, width)
    title = out.paragraph(clean(record.title, 2 * width), "dim")
    opening = _opening(out, verdict.profile_verdict(record), verdict.profile_figures(record))
    sections = [title + opening + out.paragraph(verdict.cpu_account(record), "dim")]
    threads = out.table(tables.threads_table(record))
    if lead_with_threads:
        use = tables.pool_use_table(record)
        sections = [out.table(use) or out.paragraph(use.note), threads, *sections]
    sections += [_finding(out, finding, record.kind) for finding in record.findings]
    if not verdict.is_brief(record):
        sections.append(out.table(tables.hosts_table(record)))
        sections += [_cores(out, host, named=bool(record.parts)) for host in verdict.hosts_of(record)]
        sections.append(out.table(tables.lines_table(record)))
        if not lead_with_threads:
            sections.append(threads)
        if record.kind != "cell" or verdict.problems_of(record):
            pools = tables.without(tables.profile_pools_table(record), ["set by"])
            sections += [out.table(pools), _libraries(out, record)]
    return _join([*sections, _notices(out, record.notices)])


def threads_text(record: ThreadReport, *, color: bool = False, width: int = 100) -> str:
    out = Terminal(color, width)
    sections = [[line for change in record.changes for line in out.paragraph(change, rest="  ")]]
    if check := record.check:
        outcome = "Check passed" if check.passed else "Check failed"
        sections.append(out.paragraph(f"{outcome}: {check.message}", "ok" if check.passed else "problem"))
    sections += [_finding(out, finding) for finding in record.findings]
    sections.append(out.table(tables.pools_table(record.pools)) or ["No thread pool is loaded."])
    sections.append(out.table(tables.owners_table(record.threads)))
    sections.append(out.facts("Machine", report_facts(record)))
    return _join([*sections, _notices(out, record.notices)])


def tuning_text(record: Tuning, *, color: bool = False, width: int = 100) -> str:
    out = Terminal(color, width)
    sections = [_opening(out, verdict.tuning_verdict(record), verdict.tuning_figures(record))]
    sections += [
        _notices(out, record.notices),
        out.table(tables.without(trials_table(record), ["CPU interval", "cores"])),
    ]
    if record.improved:
        sections.append(out.table(runs_table(runs_of(record))))
        for title, code in recipe_blocks(record.recipe):
            sections.append([out.paint(title, "bold"), *(f"  {clean(line)}".rstrip() for line in code.split("\n"))])
    return _join(sections)


def _join(sections: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _opening(out: Terminal, said: verdict.Verdict, figures: list[verdict.Figure]) -> list[str]:
    summary = " · ".join(f"{f.label}: {UNKNOWN}" if f.value == UNKNOWN else f"{f.value} {f.label}" for f in figures)
    return out.paragraph(said.sentence, said.severity) + out.paragraph(summary)


def _finding(out: Terminal, finding: Finding, kind: str = "") -> list[str]:
    style = "problem" if finding.severity == "problem" else "note"
    lines = out.paragraph(f"{finding.severity}[{finding_name(finding)}]", style)
    lines += out.paragraph(finding.message, first="  ")
    lines += out.paragraph(evidence_label(finding.evidence, finding.cost_s), "dim", "  evidence: ")
    lines += out.paragraph(finding.fix.text, first="  fix: ")
    settings = finding.fix.settings
    if kind in _TRYING and settings and (flags := settings_flags(settings, with_env=kind == "cell")):
        lines += out.paragraph(_TRYING[kind].format(flags), first="  try: ")
    return lines


def _notices(out: Terminal, notices: Sequence[str]) -> list[str]:
    return [line for notice in notices for line in out.paragraph(notice, "dim", "notice: ")]


def _libraries(out: Terminal, profile: Profile) -> list[str]:
    work = sum(library.work_s for library in profile.libraries)
    busiest = sorted(profile.libraries, key=lambda library: -library.work_s)[:5]
    shares = [f"{each.name} {percent(each.work_s / work)}" for each in busiest if each.work_s >= 0.01 * work > 0]
    return out.paragraph(", ".join(shares), first="Work by library: ", rest="  ")


def _cores(out: Terminal, profile: Profile, named: bool) -> list[str]:
    if not profile.cores or profile.summary.wall_s < SHORTEST_RATE_S:
        return []
    title = out.paint(f"Cores of {clean(profile.machine.host)}" if named else "Cores", "bold")
    if len(profile.cores) > _MOST_LONG_BARS:
        return [title + out.paint("  one character a CPU, from · idle to █ full", "dim"), *_short_bars(out, profile)]
    allowed, wall_s = set(profile.machine.allowed), profile.summary.wall_s
    digits = max(len(str(core.cpu)) for core in profile.cores)
    lines = [title + out.paint("  █ this workload  ░ other processes", "dim")]
    for core in profile.cores:
        own, other = share(core.own_s, wall_s), share(core.other_s, wall_s)
        bar = out.bar(own or 0, other or 0, max(10, min(40, out.width - 45)))
        outside = "" if core.cpu in allowed else "  not allowed"
        lines.append(f"  cpu {core.cpu:>{digits}}  {bar} {percent(own):>4}  others {percent(other):>4}{outside}")
    return lines


def _short_bars(out: Terminal, profile: Profile) -> list[str]:
    sockets = {place.cpu: place.socket for place in profile.machine.cpus}
    groups: dict[int | None, list[Core]] = defaultdict(list)
    for core in profile.cores:
        groups[sockets.get(core.cpu)].append(core)
    lines = [out.paint(f"  {'':10}{'this workload':{_CORES_A_LINE}}  {'other processes':{_CORES_A_LINE}}  CPUs", "dim")]
    for socket, cores in groups.items():
        for first in range(0, len(cores), _CORES_A_LINE):
            some = cores[first : first + _CORES_A_LINE]
            own = "".join(level(share(core.own_s, profile.summary.wall_s)) for core in some).ljust(_CORES_A_LINE)
            other = "".join(level(share(core.other_s, profile.summary.wall_s)) for core in some).ljust(_CORES_A_LINE)
            name = "" if first or socket is None else f"socket {socket}"
            cpus = clean(format_cpus(core.cpu for core in some), 20)
            lines.append(f"  {name:10}{out.paint(own, 'own')}  {out.paint(other, 'dim')}  {cpus}")
    if len(profile.machine.allowed) < len(profile.cores):
        lines += out.paragraph(format_cpus(profile.machine.allowed), first="  allowed   ")
    return lines
