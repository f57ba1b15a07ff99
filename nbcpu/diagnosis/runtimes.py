"""duplicate-runtime and setting-ignored: faults of the pools themselves, which need no run to be seen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbcpu.diagnosis import words
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Ignored, Pool

_REASONS = {
    "late": "It was put in `os.environ` after the library had read its settings.",
    "invalid": "The library cannot read that value.",
    "capped": "The library starts no more threads than it finds cores.",
    "limited": "`OMP_THREAD_LIMIT` caps every team.",
    "overridden": "Another variable takes precedence.",
}


def openmp_runtimes(pools: Sequence[Pool]) -> list[Pool]:
    return [pool for pool in pools if pool.library in ("libgomp", "libomp", "libiomp", "vcomp")]


def duplicate_runtime(pools: Sequence[Pool], harm_s: float | None = None) -> Finding | None:
    """For the pools of one process. `harm_s` is what their workers cost by getting in each other's way."""
    runtimes = openmp_runtimes(pools)
    if len(runtimes) < 2:
        return None
    names = [f"{pool.library} from {words.package(pool.path)}" for pool in runtimes]
    message = f"{len(runtimes)} OpenMP runtimes are loaded: {words.listed(names)}. Each has its own pool and settings"
    evidence = {"paths": [pool.path for pool in runtimes], "pid": runtimes[0].pid}
    if harm_s:
        message += ", and the idle workers of one took the CPUs that the other needed."
        text = "Make them sleep with `OMP_WAIT_POLICY=PASSIVE`, or install builds that share one runtime."
        return Finding(
            "duplicate-runtime", None, "problem", message, evidence, harm_s, Fix(text, Settings(wait="passive"))
        )
    fix = Fix("That is usual with wheels from PyPI, and harmless unless both work at once or threads are bound.")
    return Finding("duplicate-runtime", None, "note", message + ".", evidence, None, fix)


def settings_ignored(pools: Sequence[Pool], used: Sequence[Pool], launch: str) -> Iterator[Finding]:
    """A variable is a problem where a pool that does not obey it was `used`; it may be meant for child processes."""
    by_variable: dict[str, list[tuple[Pool, Ignored]]] = defaultdict(list)
    for pool in pools:
        for ignored in pool.ignored:
            by_variable[ignored.name].append((pool, ignored))
    for name, cases in by_variable.items():
        pool, ignored = next((case for case in cases if case[0] in used), cases[0])
        libraries = words.listed(dict.fromkeys(pool.library for pool, _ in cases))
        actual = ignored.actual
        runs_with = words.count(int(actual), "thread") if actual.isdigit() else f"the setting {actual!r}"
        message = (
            f"{words.code(f'{name}={ignored.asked}')} has no effect on {libraries}, which runs with {runs_with}. "
            + _REASONS.get(ignored.reason, "")
        )
        evidence = {
            "variable": name,
            "asked": ignored.asked,
            "actual": ignored.actual,
            "reason": ignored.reason,
            "library": pool.library,
        }
        severity = "problem" if pool in used and ignored.reason != "capped" else "note"
        yield Finding("setting-ignored", None, severity, message, evidence, None, _fix(pool, ignored, launch))


def _fix(pool: Pool, ignored: Ignored, launch: str) -> Fix:
    if ignored.reason == "limited":
        return Fix(f"Start {launch} without `OMP_THREAD_LIMIT`.", Settings(env={"OMP_THREAD_LIMIT": None}))
    if ignored.reason != "late":
        return Fix("Correct or remove the variable.")
    text = f"Set it before the first import, or start {launch} with {words.code(f'{ignored.name}={ignored.asked}')}."
    if "THREADS" in ignored.name and pool.settable and launch == "the kernel":
        text += f" For this kernel, `%threads {ignored.asked}` sets it now."
    return Fix(text, Settings(env={ignored.name: ignored.asked}))
