"""Name the processes of a workload, and recognise their pools from outside."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbcpu.model.threads import Pool, Process, Thread
from nbcpu.runtimes.foreign import foreign_pools
from nbcpu.runtimes.variables import thread_variables


@dataclass
class Identity:
    """What was last seen of a process."""

    parent: int
    name: str
    forked: bool = False
    command: Sequence[str] = ()
    rank: int | None = None
    env: dict[str, str] | None = None  # thread-related variables only
    runtimes: list[str] = field(default_factory=list)

    def read_environment(self, env: Mapping[str, str] | None) -> None:
        if env:
            self.env = thread_variables(env)
            rank = env.get("RANK", "") if "WORLD_SIZE" in env else ""
            self.rank = int(rank) if rank.isascii() and rank.isdigit() and len(rank) < 10 else None


def describe_processes(
    host: str, identities: Mapping[int, Identity], threads: Sequence[Thread]
) -> tuple[tuple[Process, ...], tuple[Pool, ...]]:
    by_pid: dict[int, list[Thread]] = {}
    for thread in threads:
        if thread.tid is not None:
            by_pid.setdefault(thread.pid, []).append(thread)
    processes, pools = [], []
    for pid, identity in identities.items():
        if pid not in by_pid:
            continue
        parent = identities.get(identity.parent)
        # A rank's own children inherit its variables, but are not the rank.
        rank = identity.rank if not parent or parent.rank != identity.rank else None
        name = f"rank {rank}" if rank is not None else _name(identity, parent)
        parent_pid = identity.parent if identity.parent in by_pid else None
        processes.append(Process(host, pid, parent_pid, name, rank, identity.forked, identity.env or {}))
        pools += foreign_pools(host, pid, identity.runtimes, identity.env, _team_sizes(by_pid[pid]))
    return tuple(processes), tuple(pools)


def _name(identity: Identity, parent: Identity | None) -> str:
    """The program and its script. Other arguments are left out: they may hold secrets."""
    if identity.forked or not identity.command:
        return identity.name if not parent or identity.name != parent.name else f"{identity.name} (forked)"
    program, *arguments = identity.command
    program = os.path.basename(program)
    if identity.name.startswith("pt_data_worker"):
        return identity.name
    if program.startswith("python"):
        if any(word == "torch.distributed.run" or os.path.basename(word) == "torchrun" for word in arguments[:3]):
            return "torchrun"
        if "--multiprocessing-fork" in arguments:
            return f"{program} (multiprocessing worker)"
        for before, word in zip(["", *arguments], arguments, strict=False):
            if word == "-c":
                return f"{program} -c"
            if not word.startswith("-") and before not in ("-W", "-X"):
                return f"{program} -m {word}" if before == "-m" else f"{program} {os.path.basename(word)}"
    return program


def _team_sizes(threads: Sequence[Thread]) -> Counter[str]:
    """The most workers that each runtime had at one time."""
    events = [(thread.started_s, 1, thread.runtime) for thread in threads if thread.runtime]
    events += [(thread.ended_s, -1, thread.runtime) for thread in threads if thread.runtime and thread.ended_s]
    alive: Counter[str] = Counter()
    most: Counter[str] = Counter()
    for _, change, runtime in sorted(events, key=lambda event: (event[0], -event[1])):
        alive[runtime] += change
        most[runtime] = max(most[runtime], alive[runtime])
    return most
