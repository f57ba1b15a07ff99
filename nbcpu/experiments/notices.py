"""What the user should know before trusting a re-run or a search. Each function gives no notice, or some."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence

from nbcpu.experiments.copying.inputs import Inputs
from nbcpu.experiments.jobs import Job
from nbcpu.experiments.messages import Fingerprint, Report
from nbcpu.experiments.search.rows import CPU_GOAL_TIE, TIE, Row
from nbcpu.experiments.trial.clocks import COUNTS_ENDED_CHILDREN
from nbcpu.model.cpus import format_cpus
from nbcpu.model.profile import Profile
from nbcpu.model.settings import Settings

_FAR_RATIO = 2.0
_FAR_S = 0.1  # a new process pays a few first-call costs
_BUSY_SHARE = 0.15  # of the allowed CPUs
_BUSY_CORES = 0.35  # less may be the rounding of scheduler ticks
_BUSY_SHORTEST_S = 0.3
_TOO_SHORT_S = 0.02
_STEADY = 1e-6  # a result that moves more between equal runs is a time, or random
_NAMED = 3


def describe(settings: Settings) -> str:
    parts = [
        settings.threads and f"{settings.threads} thread{'s' * (settings.threads != 1)}",
        settings.wait and f"{settings.wait} waiting",
        settings.affinity and f"affinity {settings.affinity}",
        *(f"{name}={value}" if value is not None else f"no {name}" for name, value in settings.env.items()),
        *(f"{name}={value!r:.40}" for name, value in settings.params.items()),
    ]
    return ", ".join(str(part) for part in parts if part) or "the current settings"


def left_out(inputs: Inputs | None) -> list[str]:
    if not inputs or not inputs.unsure:
        return []
    return [f"The copy lacks {_list([f'`{name}`' for name in inputs.unsure])}, which cannot be copied."]


def not_in_force(asked: Settings, job: Job, report: Report) -> list[str]:
    """Named settings that were read back as something else."""
    wanted = {"threads": asked.threads, "wait": asked.wait, "affinity": job.cpus and format_cpus(job.cpus)}
    words = {"threads": "the number of threads", "wait": "the wait policy", "affinity": "the affinity"}
    remarks = []
    for name, value in wanted.items():
        before, after = getattr(report.before, name), getattr(report.after, name)
        if value and after is not None and after != value:
            remarks.append(
                f"The cell itself sets {words[name]} to {after}, which overrides what was asked for."
                if before in (None, value)
                else f"Could not change {words[name]}: it was {after}."
            )
        elif value and name == "affinity" and after is None:
            remarks.append("Could not change the affinity: this system has none.")
    return remarks


def files_kept(paths: Collection[str]) -> list[str]:
    if not (names := _outermost(paths)):
        return []
    return [f"This run created {_list(names)}. The next run of this copy removes what it created, unless changed."]


def files_removed(paths: Collection[str]) -> list[str]:
    names = _outermost(paths)
    return [f"Removed what the trials created: {_list(names)}. --allow-writes keeps such files."] if names else []


def far_from_first(first: Profile, wall_s: float) -> list[str]:
    shorter, longer = sorted((first.summary.wall_s, wall_s))
    if first.summary.outcome != "ok" or longer < max(_FAR_RATIO * shorter, shorter + _FAR_S):
        return []
    return [
        f"The baseline took {wall_s:.3g} s on the copy, and the cell took {first.summary.wall_s:.3g} s in the kernel. "
        "The copy was made after that run: an iterator may be used up, or a cache filled."
    ]


def busy_machine(others_s: float, kernel_s: float, wall_s: float, allowed: int) -> list[str]:
    """The CPU time of other processes, and of the kernel among them, during `wall_s` of timed runs."""
    if wall_s < _BUSY_SHORTEST_S or others_s / wall_s < max(_BUSY_CORES, _BUSY_SHARE * allowed):
        return []
    ours = ", mostly threads of this kernel" if kernel_s > others_s / 2 else ""
    return [
        f"The machine was busy: other processes{ours} used {others_s / wall_s:.1f} of {allowed} CPUs "
        "during the trials. The best settings for an idle machine may differ."
    ]


def uncounted_children() -> list[str]:
    if COUNTS_ENDED_CHILDREN:
        return []
    return [
        "This system keeps no CPU time for processes that have ended, so the CPU times leave out a command, "
        "and child processes that end within a run. Go by the wall times."
    ]


def too_short(wall_s: float) -> list[str]:
    if wall_s >= _TOO_SHORT_S:
        return []
    return [f"One run takes {wall_s * 1000:.2g} ms, which is too short to time well. Repeat the work in a loop."]


def cpu_for_time(settings: Settings, row: Row, baseline: Row) -> list[str]:
    """`row` saved CPU time with these settings, and lost."""
    if not TIE < row.wall / baseline.wall <= CPU_GOAL_TIE:
        return []
    return [
        f"With {describe(settings)}, a run used {row.cpu:.3g} s of CPU time instead of {baseline.cpu:.3g} s, "
        f"and took {row.wall / baseline.wall - 1:.0%} longer. If that trade suits you, tune again with --goal cpu."
    ]


def changed_results(baseline: Sequence[Fingerprint], others: Mapping[str, Sequence[Fingerprint]]) -> list[str]:
    """`others` has the runs of each other setting. Only results that equal runs agree on are compared."""
    steady = _steady(baseline) if len(baseline) > 1 else {}
    changed = {
        setting: names
        for setting, runs in others.items()
        if (names := [name for name, entry in _steady(runs).items() if name in steady and _differ(steady[name], entry)])
    }
    if not changed:
        return []
    moved = dict.fromkeys(name if " " in name else f"`{name}`" for found in changed.values() for name in found)
    return [
        f"The result changed beyond rounding: {_list(list(moved))} came out differently with "
        f"{_list(list(changed), '; ')}. Check that this is acceptable."
    ]


def _steady(runs: Sequence[Fingerprint]) -> Fingerprint:
    return {
        name: entry
        for name, entry in (runs[0] if runs else {}).items()
        if all(name in run and not _differ((min(entry[0], _STEADY), entry[1]), run[name]) for run in runs[1:])
    }


def _differ(reference: tuple[float, tuple[float, ...]], entry: tuple[float, tuple[float, ...]]) -> bool:
    (rounding, expected), found = reference, entry[1]
    if len(expected) != len(found):
        return True
    tolerance = rounding * max((abs(number) for number in expected if math.isfinite(number)), default=0.0)
    return not all(
        one == other or abs(one - other) <= tolerance or (math.isnan(one) and math.isnan(other))
        for one, other in zip(expected, found, strict=True)
    )


def _outermost(paths: Collection[str]) -> list[str]:
    return sorted(path for path in paths if os.path.dirname(path) not in paths)


def _list(items: Sequence[str], separator: str = ", ") -> str:
    return separator.join(items[:_NAMED]) + (f" and {len(items) - _NAMED} more" if len(items) > _NAMED else "")
