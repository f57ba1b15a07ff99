"""OpenMP and BLAS runtimes, found and resized through threadpoolctl."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import glob
import itertools
import os
import struct
import threading
import warnings
from typing import Any

from nbcpu.model.threads import Ignored, Pool
from nbcpu.runtimes import waiting
from nbcpu.runtimes.runtime import Behaviour, Runtime, set_too_late, setting
from nbcpu.runtimes.variables import change_environment, count_in, start_environment
from nbcpu.system.linux.elf import symbols
from nbcpu.system.linux.memory import AddressSpace, read_mappings
from nbcpu.system.linux.syscalls import loaded_libraries

_BINDINGS = ("none", "true", "primary", "close", "spread")


class Native(Runtime):
    def __init__(self, controller: Any) -> None:
        self.controller = controller
        self.path, self.version = controller.filepath, controller.version

    def size(self) -> int | None:
        size = self.controller.get_num_threads()
        return int(size) if size else None

    def resize(self, threads: int) -> None:
        self.controller.set_num_threads(threads)

    def ask(self, function: str) -> int | None:
        call = getattr(self.controller.dynlib, function, None)
        return int(call()) if call else None


class GnuOpenMP(Native):
    library, owner, size_variables = "libgomp", "openmp", ("OMP_NUM_THREADS",)

    def describe(self) -> Pool:
        pool, limit = super().describe(), self.ask("omp_get_thread_limit")
        if not (limit and pool.threads and limit < pool.threads):
            return pool
        origin = pool.sources["threads"]
        limited = []
        if origin.startswith("OMP_") or "set" in origin:
            asker = origin.partition("=")[0] if origin.startswith("OMP_") else "set_num_threads"
            limited = [Ignored(asker, str(pool.threads), str(limit), "limited")]
        sources = pool.sources | {"threads": f"OMP_THREAD_LIMIT={limit}"}
        return dataclasses.replace(pool, threads=limit, sources=sources, ignored=(*pool.ignored, *limited))

    def size_at_load(self) -> int | None:
        return _size_in_new_thread(self.controller.dynlib._name)

    def waiting(self) -> Behaviour:
        # No call reports the spin count, so look for each candidate in the library's own data.
        now, at_start = waiting.gnu_spin_count(os.environ), waiting.gnu_spin_count(start_environment())
        words = _data_words(self.controller.filepath)
        if not words:
            return waiting.gnu_waiting(*now) if now == at_start else Behaviour()
        actual = _spin_count_among(words, [now, at_start])
        behaviour = waiting.gnu_waiting(*actual)
        name = now[1].partition("=")[0]
        if actual[0] != now[0] and name != "default":
            return dataclasses.replace(behaviour, ignored=set_too_late(name, str(behaviour.value)))
        if os.environ.get("OMP_WAIT_POLICY", "").strip().lower() not in ("", "active", "passive"):
            invalid = Ignored("OMP_WAIT_POLICY", os.environ["OMP_WAIT_POLICY"], str(behaviour.value), "invalid")
            return dataclasses.replace(behaviour, ignored=(invalid,))
        return behaviour

    def binding(self) -> Behaviour:
        kind = self.ask("omp_get_proc_bind")
        if kind is None:
            return Behaviour()
        names = [name for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY") if os.environ.get(name)]
        if kind:
            places = self.ask("omp_get_num_places")
            value = f"{_BINDINGS[min(kind, 4)]}, {places} place{'s' * (places != 1)}"
            return Behaviour(value, ", ".join(map(setting, names)) or "as it loaded")
        if names and os.environ.get("OMP_PROC_BIND", "").strip().lower() != "false":
            return Behaviour("none", "default", ignored=set_too_late(names[0], "none"))
        return Behaviour("none", "default")


class LlvmOpenMP(Native):
    library, owner, size_variables = "libomp", "openmp", ("OMP_NUM_THREADS",)

    def started(self) -> bool:
        """It reads its variables at the first call, even one that only asks, and then registers itself."""
        mark = f"__KMP_REGISTERED_LIB_{os.getpid()}"
        if not os.path.isdir("/dev/shm"):
            return True
        return mark.encode() in _c_environment() or any(
            glob.glob(f"{folder}/{mark}*") for folder in ("/dev/shm", "/tmp")
        )

    def size(self) -> int | None:
        return super().size() if self.started() else None

    def waiting(self) -> Behaviour:
        asked, source = waiting.kmp_blocktime(os.environ)
        expected = waiting.kmp_waiting(asked, source)
        actual = self.ask("kmp_get_blocktime") if self.started() else None
        if (
            actual is None
            or actual in (asked, asked * 1000)
            or expected.value == waiting.kmp_waiting(actual, "").value == "active"
        ):
            return expected
        at_start, start_source = waiting.kmp_blocktime(start_environment())
        if actual != at_start:
            return waiting.kmp_waiting(actual, "set by a call, or the runtime's choice for this processor")
        behaviour = waiting.kmp_waiting(actual, start_source)
        if source == "default":
            return behaviour
        return dataclasses.replace(behaviour, ignored=set_too_late(source.partition("=")[0], f"{actual} ms"))

    def binding(self) -> Behaviour:
        # Asking would make it bind the calling thread there and then, so only the variables are read.
        names = ("KMP_AFFINITY", "GOMP_CPU_AFFINITY", "OMP_PLACES", "OMP_PROC_BIND")
        name = next((name for name in names if os.environ.get(name)), None)
        if name is None:
            return Behaviour("none", "default")
        value = os.environ[name]
        return Behaviour("none" if value.lower() in ("false", "none", "disabled") else value, setting(name))


class IntelOpenMP(LlvmOpenMP):
    library = "libiomp"


class MicrosoftOpenMP(Native):
    library, owner, size_variables = "vcomp", "openmp", ("OMP_NUM_THREADS",)


class OpenBlas(Native):
    library, owner = "openblas", "openblas"
    size_variables = ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS")

    def describe(self) -> Pool:
        pool = super().describe()
        if self.controller.threading_layer == "disabled":
            return dataclasses.replace(pool, sources={"threads": "built without threads"}, settable=False, ignored=())
        return dataclasses.replace(pool, owner="openmp") if self.controller.threading_layer == "openmp" else pool

    def size_at_load(self) -> int | None:
        seen = [
            self._seen_at_load(f"openblas_{name}num_threads_env", f"{name or 'openblas_'}num_threads")
            for name in ("", "goto_", "omp_")
        ]
        asked = next(filter(None, seen), None)
        return asked if asked and asked <= (os.cpu_count() or 1) else None

    def waiting(self) -> Behaviour:
        if self.controller.threading_layer != "pthreads":
            return Behaviour()
        name = "OPENBLAS_THREAD_TIMEOUT"
        asked, actual = count_in(os.environ.get(name)), self._seen_at_load("openblas_thread_timeout", "thread_timeout")
        if actual is None:
            return waiting.openblas_waiting(asked) if asked == count_in(start_environment().get(name)) else Behaviour()
        behaviour = waiting.openblas_waiting(actual)
        if asked and asked != actual:
            return dataclasses.replace(behaviour, ignored=set_too_late(name, str(behaviour.value)))
        return behaviour

    def _seen_at_load(self, function: str, variable: str) -> int | None:
        """The value that it read from the environment. NumPy's build exports no function for that from 2.5 on."""
        if (value := self.ask(function)) is not None:
            return value
        offset = symbols(self.controller.filepath, "openblas_env_").get(f"openblas_env_{variable}")
        if offset is None:
            return None
        base = ctypes.c_size_t.from_address(self.controller.dynlib._handle).value  # the loader's record begins with it
        data = AddressSpace(os.getpid()).read(base + offset, 4)
        return int.from_bytes(data, "little") if data else None


class Mkl(Native):
    library, owner, size_variables = "mkl", "openmp", ("MKL_NUM_THREADS", "OMP_NUM_THREADS")


class Blis(Native):
    library, owner, size_variables = "blis", "openmp", ("BLIS_NUM_THREADS", "OMP_NUM_THREADS")

    def size_at_load(self) -> int | None:
        return None if any(name in os.environ for name in self.size_variables) else 1


_BY_PREFIX = {"libgomp": GnuOpenMP, "libomp": LlvmOpenMP, "libiomp": IntelOpenMP, "vcomp": MicrosoftOpenMP}
_BY_INTERFACE = {"openblas": OpenBlas, "mkl": Mkl, "blis": Blis}


def native_runtimes() -> list[Runtime]:
    # Importing threadpoolctl sets this variable, which hides a real fault from the user.
    before = {"KMP_DUPLICATE_LIB_OK": os.environ.get("KMP_DUPLICATE_LIB_OK")}
    import threadpoolctl

    change_environment(before)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            controllers = threadpoolctl.ThreadpoolController().lib_controllers
        except UnicodeError:
            controllers = _find_one_by_one(threadpoolctl.ThreadpoolController)
    kinds = [(_BY_PREFIX.get(found.prefix) or _BY_INTERFACE.get(found.internal_api), found) for found in controllers]
    return sorted(
        (kind(found) for kind, found in kinds if kind), key=lambda runtime: (runtime.owner != "openmp", runtime.key)
    )


def _find_one_by_one(finder_type: Any) -> list[Any]:
    """threadpoolctl's own search fails once any library's path is not UTF-8, and only private methods get round it."""
    with contextlib.suppress(AttributeError):
        finder = finder_type._from_controllers([])
        for path in loaded_libraries():
            finder._make_controller_from_path(path)
        return list(finder.lib_controllers)
    return []


def _spin_count_among(words: frozenset[int], likely: list[tuple[int, str]]) -> tuple[int, str]:
    """libgomp's spin count and its source. Any data may hold all ones or a zero, so those two prove the least."""
    usual = waiting.GNU_SPIN_COUNTS.items()
    candidates = [*likely, *((turns, "default" if name == "default" else "as it loaded") for name, turns in usual)]
    found = [(turns, source) for turns, source in candidates if turns in words or not turns]
    return min(found, key=lambda candidate: (not candidate[0], candidate[0] == waiting.GNU_ENDLESS))


@functools.cache
def _size_in_new_thread(path: str) -> int | None:
    """A size set by a call belongs to the calling thread, so a new thread still has the first one."""
    sizes: list[int] = []
    thread = threading.Thread(target=lambda: sizes.append(ctypes.CDLL(path).omp_get_max_threads()), name="nbcpu")
    try:
        thread.start()
    except RuntimeError:
        return None
    thread.join()
    return sizes[0] if sizes else None


@functools.cache
def _data_words(path: str) -> frozenset[int]:
    """The 64-bit values in a loaded library's writable data."""
    space, end = AddressSpace(os.getpid()), None
    words: set[int] = set()
    for mapping in read_mappings(os.getpid(), b"w"):
        if mapping.path == path:
            data, end = space.read(mapping.start, mapping.end - mapping.start), mapping.end
        elif mapping.start == end and not mapping.path:
            data = space.read(mapping.start, 4096)  # zero-initialised data may spill into the next page
        else:
            continue
        words.update(struct.unpack(f"{len(data) // 8}Q", data))
    return frozenset(words)


def _c_environment() -> bytes:
    """The variables that C code has set, which `os.environ` does not see."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    return b"\0".join(itertools.takewhile(bool, (entries[index] for index in itertools.count())))
