"""The pools of another process, from what it has mapped, its starting environment and its threads.

Runs in whichever process builds the profile.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from nbcpu.model.threads import Origin, Pool, Source
from nbcpu.runtimes.environment import count_in
from nbcpu.runtimes.registry import Kind, kind_of_file
from nbcpu.runtimes.runtime import Reading, SharedLibrary
from nbcpu.runtimes.sources import from_variables


def runtime_files(paths: Iterable[str]) -> list[str]:
    return [path for path in dict.fromkeys(paths) if issubclass(kind_of_file(path), SharedLibrary)]


def foreign_pools(
    host: str, pid: int, paths: Iterable[str], env: Mapping[str, str] | None, workers: Mapping[str, int]
) -> list[Pool]:
    """`env` is None if it could not be read. `workers` counts the threads by the library that started them."""
    pools = []
    for path in runtime_files(paths):
        kind = kind_of_file(path)
        size, source = _size(kind, env or {}, workers.get(path, 0))
        wait, binding = (Reading(), Reading()) if env is None else (kind.waiting_under(env), kind.binding_under(env))
        pool = Pool(
            host, pid, kind.library, kind.pool_owner(), path, None, size, wait.value, wait.spin_ms, binding.value
        )
        pools.append(pool.with_sources(threads=source, wait_policy=_inferred(wait), binding=_inferred(binding)))
    return pools


def _size(kind: Kind, env: Mapping[str, str], workers: int) -> tuple[int | None, Source | None]:
    name = next((name for name in kind.size_variables if count_in(env.get(name))), "")
    asked = count_in(env.get(name))
    # Each thread that calls OpenMP has a team of its own, so several teams of the size asked for confirm it.
    if workers and not (asked and asked > 1 and workers % (asked - 1) == 0):
        return workers + 1, Source(Origin.OTHER, "counted from its threads")
    return asked, from_variables({name: str(asked)}, name) if asked else None


def _inferred(reading: Reading) -> Source | None:
    source = reading.source
    return source and dataclasses.replace(source, text=f"{source.text}, by its starting environment")
