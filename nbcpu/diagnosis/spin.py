"""spin-wait: a pool burns CPU while it waits, in the cell or after it."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, Team, cpu_of, wait_of
from nbcpu.diagnosis.spin_lines import burning_line, waking_line
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.profile import Line
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Thread

# Shares of the workers' own time, so that they hold for 1 worker and for 127. Some spin is the price of
# quick wake-ups: the workers of a well-fed training loop spin for a fifth to a half of their time.
_PROBLEM_SHARE, _NOTE_SHARE = 0.6, 0.35
_NEEDLESS_SHARE = 0.85  # workers that spin this much add next to nothing
_LEAST_OF_ALL = 0.2  # of all CPU time
# For each worker. OpenBLAS's single spin of about 0.1 s after any call stays a note; Intel's 0.2 s does not.
_PROBLEM_S, _NOTE_S = 0.15, 0.05
_ENDLESS_TAIL_S = 0.45  # over twice the longest spin that a runtime has by default
_ENDLESS_SPIN_S = 0.8 * _ENDLESS_TAIL_S  # for each worker, within that tail
_POLLER = 0.1  # of a thread's time: with less spin it is one of those that sleep
_YIELDER = 0.3  # of a worker's user time: with more spin, its system time is spin too
_SLEEPER_SWITCHES = 10_000  # in a CPU second: with more, its system time is that of going to sleep
_DEAR_FAULT_S = 4e-6  # system time that page faults may explain is not taken for spin

_PASSIVE = {
    "libgomp": "OMP_WAIT_POLICY=PASSIVE",
    "libiomp": "KMP_BLOCKTIME=0",
    "libomp": "KMP_BLOCKTIME=0",
    "openmp": "OMP_WAIT_POLICY=PASSIVE",
    "openblas": "OPENBLAS_THREAD_TIMEOUT=4",
}
_KINDS = {
    "openmp": "OpenMP threads",
    "openblas": "OpenBLAS threads",
    "onnxruntime": "ONNX Runtime threads",
    "unknown": "threads",
}


@dataclass(frozen=True)
class _Spin:
    """What the teams of one library burnt, in all processes."""

    teams: list[Team]
    workers: int
    in_cell_s: float
    after_s: float
    share: float  # of the workers' own time
    each_s: float  # for each worker that can have a CPU
    endless: bool

    @property
    def total_s(self) -> float:
        return self.in_cell_s + self.after_s

    @property
    def mostly_after(self) -> bool:
        return self.after_s > self.in_cell_s


def burnt_by(thread: Thread) -> float:
    """Its spin, with the system time of a worker that waits by calling sched_yield, as libgomp's never do."""
    spin_s = (thread.spin_s or 0.0) - (thread.gpu_wait_s or 0.0)
    spins = thread.is_worker and "libgomp" not in (thread.runtime or "") and spin_s > _YIELDER * (thread.user_s or 0.0)
    sleeps_rarely = (thread.switches or 0) < _SLEEPER_SWITCHES * (thread.cpu_s or 0.0)
    yielding_s = max((thread.sys_s or 0.0) - (thread.page_faults or 0) * _DEAR_FAULT_S, 0.0)
    return spin_s + yielding_s if spins and sleeps_rarely else spin_s


def spin_wait(facts: Facts, contended: bool) -> list[Finding]:
    """With `contended`, spin that threads queueing for a CPU can explain is that fault's symptom, and left out."""
    if facts.summary.spin_s is None:
        return _suspicion(facts)
    spins = (_measure(facts, teams, contended) for teams in _teams_by_library(facts))
    return [_finding(facts, spin, severity) for spin in spins if (severity := _severity(facts, spin))]


def _suspicion(facts: Facts) -> list[Finding]:
    """With psutil alone: native threads that outran Python's, beside a pool that is known to spin."""
    native = [thread for team in facts.teams if team.pid == facts.root for thread in team.workers]
    callers_s = cpu_of(thread for thread in facts.threads_of(facts.root) if not thread.is_worker)
    excess_s = sum(max((thread.cpu_s or 0.0) + (thread.tail_cpu_s or 0.0) - callers_s, 0.0) for thread in native)
    spinning = [pool for pool in facts.pools_of(facts.root) if pool.wait_policy in ("default", "active")]
    if not spinning or excess_s <= max(_PROBLEM_SHARE * cpu_of(native), _PROBLEM_S):
        return []
    message = (
        f"Native threads may be spinning: they ran {words.seconds(excess_s)} longer than Python's threads. "
        "Whether that was work or waiting cannot be measured here."
    )
    fix = Fix("Re-run with passive waiting: CPU time that goes away was spin.", Settings(wait="passive"))
    return [Finding("spin-wait", None, "note", message, {"library": spinning[0].library}, excess_s, fix)]


def _teams_by_library(facts: Facts) -> list[list[Team]]:
    by_library: dict[str, list[Team]] = defaultdict(list)
    for team in facts.teams + _lone_spinners(facts):
        if team.pool is None:
            by_library[team.library].append(_pollers(team))
        # Passive workers are caught in their barrier only on the way to sleep; only perf can tell that from spin.
        elif team.pool.wait_policy != "passive" or facts.summary.spin_method == "measured":
            by_library[team.library].append(team)
    return list(by_library.values())


def _lone_spinners(facts: Facts) -> list[Team]:
    """Python's own threads, busy-waiting inside some library in a process where no pool runs."""
    with_pools = {team.pid for team in facts.teams}
    library = max(facts.profile.libraries, key=lambda library: library.spin_s, default=None)
    return [
        Team(thread.pid, library.name, None, (thread,))
        for thread in facts.busy
        if library and thread.pid not in with_pools and burnt_by(thread) > _NOTE_SHARE * (thread.cpu_s or 0.0)
    ]


def _pollers(team: Team) -> Team:
    """Threads with no known pool need not be equals: one may poll while the others sleep."""
    pollers = tuple(
        worker
        for worker in team.workers
        if burnt_by(worker) + (worker.tail_spin_s or 0.0) > _POLLER * (worker.cpu_s or 0.0)
    )
    return dataclasses.replace(team, workers=pollers or team.workers)


def _measure(facts: Facts, teams: list[Team], contended: bool) -> _Spin:
    workers = [worker for team in teams for worker in team.workers]
    in_cell_s = sum(_burnt_in_cell(facts, team, contended) for team in teams)
    after_s = sum(worker.tail_spin_s or 0.0 for worker in workers)
    workers_s = cpu_of(workers) + sum(worker.tail_cpu_s or 0.0 for worker in workers)
    at_once = min(len(workers), len(facts.allowed))
    return _Spin(
        teams,
        len(workers),
        in_cell_s,
        after_s,
        share=(in_cell_s + after_s) / max(workers_s, 1e-9),
        each_s=(in_cell_s + after_s) / at_once,
        endless=(facts.summary.tail_s or 0.0) >= _ENDLESS_TAIL_S and after_s / at_once >= _ENDLESS_SPIN_S,
    )


def _burnt_in_cell(facts: Facts, team: Team, contended: bool) -> float:
    threads = facts.threads_of(team.pid)
    excused_s = min(wait_of(threads), facts.wall_s) if contended else 0.0
    callers = [thread for thread in threads if not thread.is_worker] if _leads_its_process(facts, team) else []
    return sum(max(burnt_by(thread) - excused_s, 0.0) for thread in (*team.workers, *callers))


def _leads_its_process(facts: Facts, team: Team) -> bool:
    """Callers spin too, at a barrier. That is charged to one team: the busiest, a known pool before any other."""
    rivals = [other for other in facts.teams if other.pid == team.pid]
    leader = max(rivals, key=lambda other: (other.pool is not None, cpu_of(other.workers)), default=None)
    return leader is not None and (leader.owner, leader.pool) == (team.owner, team.pool)


def _all_cpu_s(facts: Facts) -> float:
    return facts.cpu_s + (facts.summary.tail_cpu_s or 0.0)


def _severity(facts: Facts, spin: _Spin) -> str | None:
    if spin.endless:
        return "problem"
    if spin.share < _NOTE_SHARE or spin.each_s < _NOTE_S or spin.total_s < _LEAST_OF_ALL * _all_cpu_s(facts):
        return None
    return "problem" if spin.share >= _PROBLEM_SHARE and spin.each_s >= _PROBLEM_S else "note"


def _finding(facts: Facts, spin: _Spin, severity: str) -> Finding:
    team = spin.teams[0]
    woke, burnt = _lines(facts, spin)
    estimated = "" if facts.summary.spin_method == "measured" else "an estimated "
    message = (
        f"Idle {_KINDS.get(team.owner, f'threads of {team.owner}')} burnt {estimated}{words.amount(spin.total_s)} "
        f"of {words.amount(_all_cpu_s(facts))} CPU seconds. {_story(facts, spin, woke, burnt)}"
    )
    evidence = {
        "library": team.library,
        "workers": spin.workers,
        "spin_s": spin.in_cell_s,
        "tail_spin_s": spin.after_s,
        "share_of_workers_time": min(spin.share, 1.0),
        "spin_method": facts.summary.spin_method,
        "wait_policy": team.pool.wait_policy if team.pool else None,
        "woke_line": woke.line if woke else None,
        "burnt_line": burnt.line if burnt else None,
    }
    return Finding("spin-wait", None, severity, message, evidence, spin.total_s, _fix(facts, spin))


def _lines(facts: Facts, spin: _Spin) -> tuple[Line | None, Line | None]:
    """The line that woke the pool, and the one during which it burnt."""
    # The cell's lines say nothing of another process, or of a thread that polls whatever the cell does.
    if any(team.pid != facts.root for team in spin.teams) or spin.teams[0].owner == "torch-rpc":
        return None, None
    burnt = None if spin.mostly_after else burning_line(facts.profile.lines)
    return waking_line(facts.profile.lines, burnt), burnt


def _story(facts: Facts, spin: _Spin, woke: Line | None, burnt: Line | None) -> str:
    pool = spin.teams[0].pool
    who = words.count(spin.workers, f"{pool.library} worker" if pool else "thread")
    if {team.pid for team in spin.teams} != {facts.root} or facts.profile.kind in ("command", "process"):
        who += f" in {words.listed(facts.name_of(team.pid) for team in spin.teams)}"
    if woke:
        who = f"After {words.line_and_frame(woke)}, {who}"
    spins = "spins" if spin.workers == 1 else "spin"
    if spin.endless:
        return f"{who} {spins} without end: it went on for as long as it was watched afterwards."
    if spin.mostly_after:
        return f"{who} kept spinning for {words.seconds(facts.summary.tail_s or 0.0)} after the code had ended."
    how_long = f" for about {pool.spin_ms:.0f} ms" if pool and (pool.spin_ms or 0) >= 1 else ""
    during = f", mostly during {words.line_of(burnt)}" if burnt else ""
    return f"{who} {spins}{how_long} waiting for {'more work' if woke else 'work after each job'}{during}."


def _fix(facts: Facts, spin: _Spin) -> Fix:
    team = spin.teams[0]
    if team.owner == "onnxruntime":
        return Fix('Make the session with `options.add_session_config_entry("session.intra_op.allow_spinning", "0")`.')
    if team.owner == "torch-rpc":
        text = "TensorPipe's shared-memory and InfiniBand transports poll. To use sockets alone, pass "
        return Fix(text + '`rpc.TensorPipeRpcBackendOptions(_transports=["uv"])`.')
    if team.library not in _PASSIVE:
        return Fix("Look for that library's setting to block instead of spin, or give it fewer threads.")
    if team.pool and team.pool.wait_policy == "passive":
        return Fix("The pool is passive already: its threads wait for one another. Use fewer.", Settings(threads=1))
    text = f"Start {facts.launch} with `{_PASSIVE[team.library]}`; the pool reads it once, when it starts."
    if spin.share > _NEEDLESS_SHARE and not spin.mostly_after:
        text += " The workers have so little to do that one thread may be as fast."
    return Fix(text, Settings(wait="passive"))
