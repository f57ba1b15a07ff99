"""The pools of another process, from what it has mapped, its starting environment and its threads."""

from __future__ import annotations

import ntpath
import re
from collections.abc import Iterable, Mapping

from nbcpu.model.threads import Pool
from nbcpu.runtimes import native, waiting
from nbcpu.runtimes.runtime import Behaviour, Runtime
from nbcpu.runtimes.variables import UNBOUND, count_in

_RUNTIMES: dict[str, type[Runtime]] = {
    r"libgomp": native.GnuOpenMP,
    r"libiomp5?(md)?[-.]": native.IntelOpenMP,
    r"libomp(140)?[-.]": native.LlvmOpenMP,
    r"vcomp": native.MicrosoftOpenMP,
    r"lib(scipy_)?openblas": native.OpenBlas,
    r"(lib)?mkl_rt": native.Mkl,
    r"libblis": native.Blis,
}
_ANY_RUNTIME = re.compile("|".join(_RUNTIMES))


def runtime_files(paths: Iterable[str]) -> list[str]:
    return [path for path in dict.fromkeys(paths) if _ANY_RUNTIME.match(_file_name(path))]


def foreign_pools(
    host: str, pid: int, paths: Iterable[str], env: Mapping[str, str] | None, workers: Mapping[str, int]
) -> list[Pool]:
    """`workers` counts the process's threads by the library that started them."""
    pools = []
    for path in runtime_files(paths):
        kind = next(kind for pattern, kind in _RUNTIMES.items() if re.match(pattern, _file_name(path)))
        variable = next((name for name in kind.size_variables if count_in((env or {}).get(name))), None)
        size = count_in(env[variable]) if env and variable else None
        sources = {"threads": f"{variable}={size}"} if size else {}
        # Each thread that calls OpenMP has a team of its own, so several teams of that size confirm it.
        if workers.get(path) and not (size and size > 1 and workers[path] % (size - 1) == 0):
            size, sources = workers[path] + 1, {"threads": "counted from its threads"}
        wait, binding = (Behaviour(), Behaviour()) if env is None else (_waiting(kind, env), _binding(kind, env))
        for name, behaviour in (("wait_policy", wait), ("binding", binding)):
            if behaviour.source:
                sources[name] = f"{behaviour.source}, by its starting environment"
        pools.append(
            Pool(
                host, pid, kind.library, kind.owner, path, None, size, wait.value, wait.spin_ms, binding.value, sources
            )
        )
    return pools


def _file_name(path: str) -> str:
    return ntpath.basename(path).lower()  # which knows both separators; Windows has VCOMP140.DLL


def _waiting(kind: type[Runtime], env: Mapping[str, str]) -> Behaviour:
    if kind is native.GnuOpenMP:
        return waiting.gnu_waiting(*waiting.gnu_spin_count(env))
    if issubclass(kind, native.LlvmOpenMP):
        return waiting.kmp_waiting(*waiting.kmp_blocktime(env))
    if kind is native.OpenBlas:
        return waiting.openblas_waiting(count_in(env.get("OPENBLAS_THREAD_TIMEOUT")))
    return Behaviour()


def _binding(kind: type[Runtime], env: Mapping[str, str]) -> Behaviour:
    if not issubclass(kind, native.GnuOpenMP | native.LlvmOpenMP):
        return Behaviour()
    names = [name for name in UNBOUND if env.get(name) and not (kind is native.GnuOpenMP and name.startswith("KMP"))]
    if not names or env[names[0]].lower() in ("false", "none", "disabled"):
        return Behaviour("none", "default")
    return Behaviour("true", f"{names[0]}={env[names[0]]}")
