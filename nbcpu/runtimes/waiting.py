"""What each runtime's wait variables mean: a policy, and roughly how long an idle worker spins."""

from __future__ import annotations

import re
from collections.abc import Mapping

from nbcpu.runtimes.runtime import Behaviour

GNU_SPIN_COUNTS = {"default": 300_000, "active": 30_000_000_000, "passive": 0}
GNU_ENDLESS = 2**64 - 1
_GNU_HARDLY_ANY = 1000  # the most that libgomp leaves of the spin of a crowded pool
_GNU_TURNS_PER_MS = 30_000  # a turn is one `pause`, whose length varies tenfold between processors
_KMP_ENDLESS_MS = 2_000_000  # "infinite" reads back as INT_MAX, in milliseconds or microseconds
_CYCLES_PER_MS = 2.5e6


def gnu_spin_count(env: Mapping[str, str]) -> tuple[int, str]:
    """The turns that libgomp spins for in this environment, and the variable that says so."""
    text = env.get("GOMP_SPINCOUNT", "").strip().lower()
    if text in ("infinite", "infinity"):
        return GNU_ENDLESS, f"GOMP_SPINCOUNT={env['GOMP_SPINCOUNT']}"
    if match := re.fullmatch(r"([0-9]{1,20})\s*([kmgt]?)", text):
        turns = int(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1 if match[2] else 0)
        return min(turns, GNU_ENDLESS), f"GOMP_SPINCOUNT={env['GOMP_SPINCOUNT']}"
    policy = env.get("OMP_WAIT_POLICY", "").strip().lower()
    if policy in ("active", "passive"):
        return GNU_SPIN_COUNTS[policy], f"OMP_WAIT_POLICY={env['OMP_WAIT_POLICY']}"
    return GNU_SPIN_COUNTS["default"], "default"


def gnu_waiting(turns: int, source: str) -> Behaviour:
    if turns >= GNU_SPIN_COUNTS["active"]:
        return Behaviour("active", source)
    return Behaviour("passive" if turns <= _GNU_HARDLY_ANY else "default", source, turns / _GNU_TURNS_PER_MS)


def kmp_blocktime(env: Mapping[str, str]) -> tuple[float, str]:
    """Milliseconds that Intel's or LLVM's OpenMP spins for in this environment, and the variable that says so."""
    text = env.get("KMP_BLOCKTIME", "").strip().lower()
    if text in ("infinite", "infinity"):
        return float("inf"), f"KMP_BLOCKTIME={env['KMP_BLOCKTIME']}"
    if match := re.fullmatch(r"([0-9]{1,10})\s*(ms|us)?", text):
        return int(match[1]) / (1000 if match[2] == "us" else 1), f"KMP_BLOCKTIME={env['KMP_BLOCKTIME']}"
    policy = env.get("OMP_WAIT_POLICY", "").strip().lower()
    if policy in ("active", "passive"):
        return float("inf") if policy == "active" else 0, f"OMP_WAIT_POLICY={env['OMP_WAIT_POLICY']}"
    return 200, "default"


def kmp_waiting(blocktime_ms: float, source: str) -> Behaviour:
    if blocktime_ms >= _KMP_ENDLESS_MS:
        return Behaviour("active", source)
    return Behaviour("default" if blocktime_ms else "passive", source, blocktime_ms)


def openblas_waiting(timeout: int | None) -> Behaviour:
    """OpenBLAS spins for 2**timeout cycles."""
    power = min(max(timeout, 4), 30) if timeout else 28
    policy = "passive" if power <= 16 else "active" if power > 28 else "default"
    return Behaviour(
        policy, f"OPENBLAS_THREAD_TIMEOUT={timeout}" if timeout else "default", round(2**power / _CYCLES_PER_MS, -1)
    )
