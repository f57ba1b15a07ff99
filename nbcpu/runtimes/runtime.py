"""What nbcpu needs to know of a thread runtime. A new one is a small subclass."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass
from typing import ClassVar

from nbcpu.model.threads import Ignored, Pool
from nbcpu.runtimes.variables import count_in, start_environment
from nbcpu.system.affinity import allowed_cpus
from nbcpu.system.describe import describe_machine

# What nbcpu itself has set, so that it is neither blamed on the user nor reported as ignored.
sizes_we_set: dict[str, int] = {}
variables_we_set: dict[str, str] = {}


@dataclass(frozen=True)
class Behaviour:
    """A wait policy or a binding as it really is, and what was asked for in vain."""

    value: str | None = None
    source: str | None = None
    spin_ms: float | None = None
    ignored: tuple[Ignored, ...] = ()


class Runtime:
    library: ClassVar[str]
    owner: ClassVar[str]
    size_variables: ClassVar[tuple[str, ...]] = ()  # the strongest first
    settable: ClassVar[bool] = True

    path: str | None = None
    version: str | None = None

    @property
    def key(self) -> str:
        """Names this pool in any process that has loaded the same libraries."""
        return f"{self.library}:{self.path}"

    def size(self) -> int | None:
        """None where asking would start the pool, and so fix its settings."""
        raise NotImplementedError

    def resize(self, threads: int) -> None:
        raise NotImplementedError

    def size_at_load(self) -> int | None:
        """The size before any call changed it, where the runtime still knows."""
        return None

    def waiting(self) -> Behaviour:
        return Behaviour()

    def binding(self) -> Behaviour:
        return Behaviour()

    def describe(self) -> Pool:
        size = self.size()
        origin, ignored = self._explain_size(size)
        waiting, binding = self.waiting(), self.binding()
        sources = {"threads": origin, "wait_policy": waiting.source, "binding": binding.source}
        return Pool(
            host=platform.node() or "localhost",
            pid=os.getpid(),
            library=self.library,
            owner=self.owner,
            path=self.path,
            version=self.version,
            threads=size,
            wait_policy=waiting.value,
            spin_ms=waiting.spin_ms,
            binding=binding.value,
            sources={name: source for name, source in sources.items() if source},
            settable=self.settable,
            ignored=(*ignored, *waiting.ignored, *binding.ignored),
        )

    def _explain_size(self, size: int | None) -> tuple[str, list[Ignored]]:
        if size is None:
            return "not started: it will read the environment at first use", []
        if sizes_we_set.get(self.key) == size:
            return "set through nbcpu", []
        start, at_load = start_environment(), self.size_at_load()
        now = {name: os.environ[name] for name in self.size_variables if os.environ.get(name)}
        seen = [(name, env[name]) for env in (now, start) for name in self.size_variables if name in env]
        obeyed = next(((name, value) for name, value in seen if count_in(value) == size), None)
        as_loaded = size == at_load or (at_load is None and (bool(obeyed) or size in _usual_sizes()))
        ignored = [Ignored(name, value, str(size), "invalid") for name, value in now.items() if not count_in(value)]
        name, value = next(((name, value) for name, value in now.items() if count_in(value)), ("", ""))
        asked = count_in(value)
        if asked and asked != size and as_loaded and variables_we_set.get(name) != value:
            if asked > size >= min(_usual_sizes()) and (start.get(name) == value or asked > len(allowed_cpus())):
                ignored.append(Ignored(name, value, str(size), "capped"))
            elif start.get(name) != value:
                ignored.append(Ignored(name, value, str(size), "late"))
            else:
                as_loaded = False
        if not as_loaded:
            return "set by a call" + (f", over {name}={value}" if asked and asked != size else ""), ignored
        return "=".join(obeyed) if obeyed else "default", ignored


def _usual_sizes() -> set[int]:
    """Sizes that runtimes choose for themselves."""
    machine = describe_machine()
    return {len(machine.allowed), len(machine.allowed_physical), len(machine.cpus)}


def setting(name: str) -> str:
    return f"{name}={os.environ.get(name, start_environment().get(name))}"


def set_too_late(name: str, actual: str) -> tuple[Ignored, ...]:
    """For a variable that the pool does not obey: it was put there after the start, or cannot be read."""
    value = os.environ[name]
    return (Ignored(name, value, actual, "invalid" if start_environment().get(name) == value else "late"),)
