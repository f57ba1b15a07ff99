"""Work out where a pool's size came from, and which variables it ignores. Runs in the kernel and in trials."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from nbcpu.model.threads import Ignored, Origin, Reason, Source
from nbcpu.runtimes.environment import count_in, start_environment
from nbcpu.system.describe import describe_machine

DEFAULT = Source(Origin.DEFAULT, "default")
_AT_LIMIT = Source(Origin.DEFAULT, "default, the most that it allows")
AS_LOADED = Source(Origin.OTHER, "as it loaded")  # by a variable that has gone since

# What nbcpu itself has set, so that it is neither blamed on the user nor reported as ignored.
sizes_we_set: dict[str, int] = {}
variables_we_set: dict[str, str | None] = {}


def from_variables(env: Mapping[str, str], *names: str, origin: Origin = Origin.VARIABLE) -> Source:
    return Source(origin, ", ".join(f"{name}={env[name]}" for name in names), {name: env[name] for name in names})


def was_at_start(name: str, value: str) -> bool:
    return start_environment().get(name) == value


def explain_size(
    key: str, size: int | None, at_load: int | None, names: Sequence[str], most: int | None, counts_quota: bool
) -> tuple[Source, list[Ignored]]:
    """For the pool `key`, which reads the variables `names`. Its first size and its limit are None if unknown."""
    if size is None:
        return Source(Origin.OTHER, "not started: it will read the environment at first use"), []
    if sizes_we_set.get(key) == size:
        return Source(Origin.CALL, "set through nbcpu"), []
    machine = describe_machine()
    defaults = {len(machine.allowed), len(machine.allowed_physical), len(machine.cpus)}
    if counts_quota and machine.quota:
        defaults.add(min(max(int(machine.quota), 1), len(machine.allowed)))
    is_at_limit = size == most and size < max(defaults)
    now = {name: os.environ[name] for name in names if os.environ.get(name)}
    matching = [(env, name) for env in (now, start_environment()) for name in names if count_in(env.get(name)) == size]
    unchanged = size == at_load if at_load else bool(matching) or size in defaults or is_at_limit
    ignored = [Ignored(name, value, str(size), Reason.INVALID) for name, value in now.items() if not count_in(value)]
    name, value = next(((name, value) for name, value in now.items() if count_in(value)), ("", ""))
    asked = count_in(value) or size
    if asked != size and unchanged and variables_we_set.get(name) != value:
        is_out_of_cores = size >= min(defaults) and (was_at_start(name, value) or asked > len(machine.allowed))
        if asked > size and (is_at_limit or is_out_of_cores):
            ignored.append(Ignored(name, value, str(size), Reason.CAPPED))
        elif not was_at_start(name, value):
            ignored.append(Ignored(name, value, str(size), Reason.LATE))
        else:
            unchanged = False  # it read that variable, so only a call explains another size
    if not unchanged:
        return Source(Origin.CALL, "set by a call" + (f", over {name}={value}" if asked != size else "")), ignored
    return from_variables(*matching[0]) if matching else _AT_LIMIT if is_at_limit else DEFAULT, ignored
