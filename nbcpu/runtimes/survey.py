"""The pools of this process, and the settings that they add up to."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence

from nbcpu.model.cpus import Cpus, format_cpus
from nbcpu.model.settings import Settings
from nbcpu.model.threads import Pool
from nbcpu.runtimes.libraries import imported_runtimes
from nbcpu.runtimes.native import native_runtimes
from nbcpu.runtimes.runtime import Runtime
from nbcpu.runtimes.variables import apply_environment, start_environment, thread_variables
from nbcpu.system.affinity import thread_masks
from nbcpu.system.linux.syscalls import loaded_libraries


def loaded_runtimes() -> list[Runtime]:
    """torch comes first: at its first call it resizes its OpenMP runtime."""
    imported = imported_runtimes()
    torch = [runtime for runtime in imported if runtime.library.startswith("torch")]
    return torch + native_runtimes() + imported[len(torch) :]


def describe_pools() -> tuple[Pool, ...]:
    pools = []
    for runtime in loaded_runtimes():
        with contextlib.suppress(Exception):  # a library half imported, or of a version that we have not met
            pools.append(runtime.describe())
    return tuple(_with_openmp_behaviour(pool, pools) for pool in pools)


def settings_in_force(pools: Sequence[Pool]) -> Settings:
    cpus = set(thread_masks().get(os.getpid(), ()))
    if any(pool.binding not in (None, "none") for pool in pools):  # the main thread has only the first place
        cpus = cpus.union(*thread_masks().values())
    return settings_of(pools, tuple(cpus), os.environ)


def settings_of(pools: Sequence[Pool], cpus: Cpus | None, env: Mapping[str, str]) -> Settings:
    """The size and policy are those of the leading pool: torch's, then OpenMP's, then the others'."""
    leading = [pool for pool in pools if pool.library != "torch-interop"]
    return Settings(
        threads=next((pool.threads for pool in leading if pool.threads), None),
        wait=next((pool.wait_policy for pool in leading if pool.wait_policy), None),
        affinity=format_cpus(cpus) if cpus else None,
        env=dict(thread_variables(env)),
    )


def environment_at_load() -> dict[str, str]:
    """`os.environ`, with the variables that came too late for a loaded runtime put back as they were."""
    pools, start = describe_pools(), start_environment()
    late = {ignored.name for pool in pools for ignored in pool.ignored if ignored.reason == "late"}
    sources = [part for pool in pools for source in pool.sources.values() for part in source.split(", ")]
    obeyed = thread_variables({name: value for name, _, value in (part.partition("=") for part in sources)})
    removed_since = {name: value for name, value in obeyed.items() if name not in os.environ}
    return apply_environment(os.environ, {name: start.get(name) for name in late} | removed_since)


def runtime_paths() -> list[str]:
    """The loaded OpenMP and BLAS libraries, the first loaded first."""
    order = {os.path.realpath(path): index for index, path in enumerate(loaded_libraries())}
    return sorted((runtime.path for runtime in native_runtimes() if runtime.path), key=lambda path: order.get(path, 0))


def _with_openmp_behaviour(pool: Pool, pools: Sequence[Pool]) -> Pool:
    """torch, MKL and BLIS have no threads of their own: they wait and bind as their OpenMP runtime does."""
    runtimes = [other for other in pools if other.library in ("libgomp", "libomp", "libiomp")]
    if pool.owner != "openmp" or pool in runtimes or not runtimes:
        return pool
    preloaded = os.environ.get("LD_PRELOAD", "")

    def nearness(runtime: Pool) -> tuple[bool, bool]:
        path = runtime.path or ""
        return os.path.basename(path).partition(".")[0] in preloaded, path.startswith(pool.path or "?")

    runtime = max(runtimes, key=nearness)
    if runtime.sources["threads"].startswith("OMP_THREAD_LIMIT"):
        pool = dataclasses.replace(
            pool, threads=runtime.threads, sources=pool.sources | {"threads": runtime.sources["threads"]}
        )
    sources = pool.sources | dict.fromkeys(("wait_policy", "binding"), f"as {runtime.library}")
    return dataclasses.replace(
        pool, wait_policy=runtime.wait_policy, spin_ms=runtime.spin_ms, binding=runtime.binding, sources=sources
    )
