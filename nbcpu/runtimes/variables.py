"""The environment variables that thread pools read."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping

from nbcpu.model.settings import Settings
from nbcpu.system.linux import procfs

Changes = dict[str, str | None]

# Saved profiles hold the variables that match, and no others.
_THREAD_VARIABLE = re.compile(
    r"OMP_(NUM_THREADS|WAIT_POLICY|PROC_BIND|PLACES|DYNAMIC|THREAD_LIMIT|SCHEDULE|NESTED|MAX_ACTIVE_LEVELS|STACKSIZE)"
    r"|GOMP_(CPU_AFFINITY|SPINCOUNT|STACKSIZE)"
    r"|KMP_(AFFINITY|BLOCKTIME|LIBRARY|HW_SUBSET|USE_YIELD)"
    r"|MKL_(DYNAMIC|THREADING_LAYER)"
    r"|OPENBLAS_(THREAD_TIMEOUT|MAIN_FREE)"
    r"|(MKL|MKL_DOMAIN|OPENBLAS|GOTO|BLIS|NUMBA|NUMEXPR|RAYON|OPENCV_FOR_THREADS)_NUM(_THREADS)?"
    r"|(NUMEXPR|POLARS)_MAX_THREADS|VECLIB_MAXIMUM_THREADS|NUMBA_THREADING_LAYER|TOKENIZERS_PARALLELISM"
)
# Pools that read these can still be resized afterwards; the others are fixed or capped for good.
RESIZABLE_SIZES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS")
_OTHER_SIZES = ("NUMBA_NUM_THREADS", "NUMEXPR_NUM_THREADS", "POLARS_MAX_THREADS", "OPENCV_FOR_THREADS_NUM")
WAIT_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME", "KMP_LIBRARY", "OPENBLAS_THREAD_TIMEOUT")
UNBOUND: Changes = dict.fromkeys(("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET"))

_POLICIES: dict[str, Changes] = {
    "default": {},
    "passive": {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "4"},
    "active": {"OMP_WAIT_POLICY": "ACTIVE", "KMP_BLOCKTIME": "infinite", "OPENBLAS_THREAD_TIMEOUT": "30"},
}


def thread_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in sorted(env) if _THREAD_VARIABLE.fullmatch(name)}


def threads_environment(threads: int) -> Changes:
    return dict.fromkeys(RESIZABLE_SIZES + _OTHER_SIZES, str(threads))


def wait_environment(policy: str) -> Changes:
    return dict.fromkeys(WAIT_VARIABLES) | _POLICIES[policy]


def environment_for(settings: Settings) -> Changes:
    """What a new process needs changed in its environment, for these settings to hold from its start."""
    return (
        (threads_environment(settings.threads) if settings.threads else {})
        | (wait_environment(settings.wait) if settings.wait else {})
        | (UNBOUND if settings.affinity else {})
        | settings.env
    )


def apply_environment(base: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**base, **changes}.items() if value is not None}


def change_environment(changes: Mapping[str, str | None]) -> Changes:
    """Change `os.environ`, and return the changes that put it back."""
    before = {name: os.environ.get(name) for name in changes}
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


@functools.cache
def start_environment() -> dict[str, str]:
    """The environment that this process was started with; without /proc, as it was at the first call."""
    return procfs.environment(os.getpid()) or dict(os.environ)


def count_in(value: str | None) -> int | None:
    """The thread count that a variable asks for: of `4,2`, the outer level."""
    match = re.fullmatch(r"\s*\+?([0-9]{1,9})\s*(,[\s0-9,]*)?", value or "")
    return (int(match[1]) or None) if match else None
