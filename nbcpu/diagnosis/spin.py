"""spin-wait: a pool burns CPU while it waits, in the cell or after it."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

from nbcpu.diagnosis import words
from nbcpu.diagnosis.facts import Facts, Team, cpu_of, wait_of
from nbcpu.model.findings import Finding, Fix
from nbcpu.model.profile import Line
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Thread

# Shares of the workers' own time, so that they hold for 1 worker and for 127. Some spin is the price of
# quick wake-ups: the workers of a well-fed training loop spin for a fifth to a half of their time.
_PROBLEM_SHARE, _NOTE_SHARE = 0.6, 0.35
_LEAST_OF_ALL = 0.2  # of all CPU time
# For each worker. OpenBLAS's single spin of about 0.1 s after any call stays a note; Intel's 0.2 s does not.
_PROBLEM_S, _NOTE_S = 0.15, 0.05
_ENDLESS_TAIL_S = 0.45

_PASSIVE = {
    "libgomp": "OMP_WAIT_POLICY=PASSIVE",
    "libiomp": "KMP_BLOCKTIME=0",
    "libomp": "KMP_BLOCKTIME=0",
    "openmp": "OMP_WAIT_POLICY=PASSIVE",
    "openblas": "OPENBLAS_THREAD_TIMEOUT=4",
}
_KINDS = {"openmp": "OpenMP threads", "openblas": "OpenBLAS threads", "onnxruntime": "ONNX Runtime threads"}


def burnt_by(thread: Thread) -> float:
    """Its spin, with the system time of a worker that waits by calling sched_yield."""
    spin_s = (thread.spin_s or 0.0) - (thread.gpu_wait_s or 0.0)
    yields = thread.is_worker and spin_s > 0.3 * (thread.user_s or 0.0)
    sleeps_rarely = (thread.switches or 0) < 10_000 * (thread.cpu_s or 0.0)
    return spin_s + (thread.sys_s or 0.0) * (yields and sleeps_rarely)


def spin_wait(facts: Facts, contended: bool) -> Iterator[Finding]:
    """With `contended`, spin that threads queueing for a CPU can explain is that fault's symptom, and left out."""
    if facts.summary.spin_s is None:
        yield from _suspicion(facts)
        return
    by_library: dict[str, list[Team]] = defaultdict(list)
    for team in facts.teams + _lone_spinners(facts):
        if team.pool is None:  # not a team of equals: one thread may poll while the others sleep
            spinners = tuple(w for w in team.workers if burnt_by(w) + (w.tail_spin_s or 0.0) > 0.1 * (w.cpu_s or 0.0))
            team = dataclasses.replace(team, workers=spinners or team.workers)
        # Passive workers are caught in their barrier only on the way to sleep; only perf can tell that from spin.
        if not (team.pool and team.pool.wait_policy == "passive" and facts.summary.spin_method != "measured"):
            by_library[team.library].append(team)
    for teams in by_library.values():
        if finding := _judge(facts, teams, contended):
            yield finding


def _suspicion(facts: Facts) -> Iterator[Finding]:
    """With psutil alone: native threads that outran Python's, beside a pool that is known to spin."""
    threads = facts.threads_of(facts.root or 0)
    native = [thread for team in facts.teams if team.pid == facts.root for thread in team.workers]
    callers_s = cpu_of(thread for thread in threads if not thread.is_worker)
    excess_s = sum(max((thread.cpu_s or 0.0) + (thread.tail_cpu_s or 0.0) - callers_s, 0.0) for thread in native)
    spinning = [pool for pool in facts.pools_of(facts.root or 0) if pool.wait_policy in ("default", "active")]
    if spinning and excess_s > max(_PROBLEM_SHARE * cpu_of(native), _PROBLEM_S):
        message = (
            f"Native threads may be spinning: they ran {words.seconds(excess_s)} longer than Python's threads. "
            "Whether that was work or waiting cannot be measured here."
        )
        fix = Fix("Re-run with passive waiting: CPU time that goes away was spin.", Settings(wait="passive"))
        yield Finding("spin-wait", None, "note", message, {"library": spinning[0].library}, excess_s, fix)


def _lone_spinners(facts: Facts) -> list[Team]:
    """Python's own threads, busy-waiting inside some library in a process where no pool runs."""
    with_pools = {team.pid for team in facts.teams}
    library = max(facts.profile.libraries, key=lambda library: library.spin_s, default=None)
    return [
        Team(thread.pid, library.name, None, (thread,))
        for thread in facts.busy
        if library and thread.pid not in with_pools and burnt_by(thread) > _NOTE_SHARE * (thread.cpu_s or 0.0)
    ]


def _judge(facts: Facts, teams: list[Team], contended: bool) -> Finding | None:
    workers = [worker for team in teams for worker in team.workers]
    in_cell_s = 0.0
    for team in teams:
        threads = facts.threads_of(team.pid)
        excused_s = min(wait_of(threads), facts.wall_s) if contended else 0.0
        rivals = [other for other in facts.teams if other.pid == team.pid]
        called = max(rivals, key=lambda other: (other.pool is not None, cpu_of(other.workers)), default=None)
        is_called = called is not None and (called.owner, called.pool) == (team.owner, team.pool)
        callers = [thread for thread in threads if not thread.is_worker] if is_called else []
        in_cell_s += sum(max(burnt_by(thread) - excused_s, 0.0) for thread in (*team.workers, *callers))
    after_s = sum(worker.tail_spin_s or 0.0 for worker in workers)
    cost_s, all_s = in_cell_s + after_s, facts.cpu_s + (facts.summary.tail_cpu_s or 0.0)
    share = cost_s / max(cpu_of(workers) + sum(worker.tail_cpu_s or 0.0 for worker in workers), 1e-9)
    each_s = cost_s / min(len(workers), len(facts.allowed))
    endless = (facts.summary.tail_s or 0.0) >= _ENDLESS_TAIL_S and after_s / min(
        len(workers), len(facts.allowed)
    ) >= 0.8 * _ENDLESS_TAIL_S
    if not endless and (share < _NOTE_SHARE or each_s < _NOTE_S or cost_s < _LEAST_OF_ALL * all_s):
        return None
    team, estimated = teams[0], facts.summary.spin_method != "measured"
    woke, burnt = _lines(facts) if in_cell_s >= after_s else (_waking_line(facts, None), None)
    # The cell's lines say nothing of another process, or of a thread that polls whatever the cell does.
    if any(team.pid != facts.root for team in teams) or team.owner == "torch-rpc":
        woke = burnt = None
    kind = _KINDS.get(team.owner, "threads" if team.owner == "unknown" else f"threads of {team.owner}")
    message = (
        f"Idle {kind} burnt {'an estimated ' * estimated}{words.amount(cost_s)} of {words.amount(all_s)} CPU seconds. "
        + _story(facts, teams, woke, burnt, in_cell_s, after_s, endless)
    )
    evidence = {
        "library": team.library,
        "workers": len(workers),
        "spin_s": in_cell_s,
        "tail_spin_s": after_s,
        "share_of_workers_time": min(share, 1.0),
        "spin_method": facts.summary.spin_method,
        "wait_policy": team.pool.wait_policy if team.pool else None,
        "woke_line": woke.line if woke else None,
        "burnt_line": burnt.line if burnt else None,
    }
    severity = "problem" if endless or (share >= _PROBLEM_SHARE and each_s >= _PROBLEM_S) else "note"
    return Finding(
        "spin-wait", None, severity, message, evidence, cost_s, _fix(facts, team, share, after_s > in_cell_s)
    )


def _lines(facts: Facts) -> tuple[Line | None, Line | None]:
    burnt = max(
        (line for line in facts.profile.lines if line.spin_s), key=lambda line: line.spin_s or 0.0, default=None
    )
    return _waking_line(facts, burnt), burnt


def _waking_line(facts: Facts, burnt: Line | None) -> Line | None:
    """The line during which the workers do most of their real work, beyond what any line shows by chance."""
    chance = (burnt.pool_work_s or 0.0) / burnt.wall_s if burnt and burnt.wall_s else 0.0
    others = [line for line in facts.profile.lines if line is not burnt]
    best = max(others, key=lambda line: (line.pool_work_s or 0.0) - chance * line.wall_s, default=None)
    if best is None:
        return None
    if (best.pool_work_s or 0.0) > max(0.25, 2 * chance) * best.wall_s and best.samples >= 5:
        return best
    # The jobs are too brief to be caught. They come from a line that computes in native code while the pool is awake.
    computing = [line for line in others if not _sleeps(line)] or others
    caller = max(computing, key=lambda line: (_native(line) * _awake_s(line), line.wall_s))
    if burnt is None or _sleeps(burnt):
        return caller
    return caller if caller.samples_without_gil >= 2 and _native(caller) > 1.5 * _native(burnt) else None


def _sleeps(line: Line) -> bool:
    return (line.cpu_s or 0.0) - (line.spin_s or 0.0) < 0.2 * line.wall_s


def _native(line: Line) -> float:
    return line.samples_without_gil / max(line.samples, 1)


def _awake_s(line: Line) -> float:
    return (line.spin_s or 0.0) + (line.pool_work_s or 0.0)


def _story(
    facts: Facts,
    teams: list[Team],
    woke: Line | None,
    burnt: Line | None,
    in_cell_s: float,
    after_s: float,
    endless: bool,
) -> str:
    team, workers = teams[0], sum(len(team.workers) for team in teams)
    who = words.count(workers, "thread" if team.pool is None else f"{team.library} worker")
    if {team.pid for team in teams} != {facts.root} or facts.profile.kind in ("command", "process"):
        who += f" in {words.listed(facts.name_of(team.pid) for team in teams)}"
    spins = "spins" if workers == 1 else "spin"
    opening = ""
    if woke:
        opening = f"After {words.line_of(woke)}{f' (in {woke.frame})' if woke.frame else ''}, "
    if endless:
        return f"{opening}{who} {spins} without end: it went on for as long as it was watched afterwards."
    if after_s > in_cell_s:
        return (
            f"{opening}{who} kept spinning for {words.seconds(facts.summary.tail_s or 0.0)} after the code had ended."
        )
    how_long = f" for about {team.pool.spin_ms:.0f} ms" if team.pool and (team.pool.spin_ms or 0) >= 1 else ""
    during = f", mostly during {words.line_of(burnt)}" if burnt else ""
    return f"{opening}{who} {spins}{how_long} waiting for {'more work' if woke else 'work after each job'}{during}."


def _fix(facts: Facts, team: Team, share: float, after_the_end: bool) -> Fix:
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
    if share > 0.85 and not after_the_end:
        text += " The workers have so little to do that one thread may be as fast."
    return Fix(text, Settings(wait="passive"))
