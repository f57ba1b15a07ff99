"""Change pool sizes and affinity in this process, read them back, and undo it.

OpenMP's size belongs to the calling thread, so call these on the thread that will do the work.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from nbcpu.model.cpus import Cpus, format_cpus
from nbcpu.runtimes.runtime import Runtime, sizes_we_set, variables_we_set
from nbcpu.runtimes.survey import loaded_runtimes
from nbcpu.runtimes.variables import RESIZABLE_SIZES, Changes, change_environment, count_in
from nbcpu.system.affinity import PER_THREAD, set_masks, thread_masks
from nbcpu.system.describe import describe_machine


def pool_sizes() -> dict[str, int]:
    sizes = {runtime.key: _size_of(runtime) for runtime in loaded_runtimes() if runtime.settable}
    return {key: size for key, size in sizes.items() if size}


def set_pool_sizes(sizes: Mapping[str, int]) -> None:
    for runtime in loaded_runtimes() * 2:  # twice: starting numba's pool resizes OpenMP's
        # A needless call is not harmless: torch's starts threads, and cannot be undone.
        if runtime.settable and runtime.key in sizes and _size_of(runtime) not in (None, sizes[runtime.key]):
            with contextlib.suppress(Exception):
                runtime.resize(sizes[runtime.key])


@dataclass
class Change:
    """What was set, as read back, and how things were before."""

    report: tuple[str, ...] = ()
    _imposed: set[int] = field(default_factory=set)  # sizes that a pool loaded meanwhile would take from us
    _sizes: dict[str, int] = field(default_factory=dict)
    _known: set[str] = field(default_factory=set)
    _variables: Changes = field(default_factory=dict)
    _ours: tuple[dict[str, int], dict[str, str]] = field(default_factory=lambda: ({}, {}))
    _masks: dict[int, Cpus] = field(default_factory=dict)

    def undo(self) -> None:
        if self._masks:
            # Threads born since then took the narrow mask from their creator.
            inherited = self._masks.get(os.getpid(), ())
            set_masks({tid: self._masks.get(tid, inherited) for tid in thread_masks()})
        change_environment(self._variables)
        set_pool_sizes(self._sizes | self._sizes_of_new_pools())
        sizes_we_set.clear()
        sizes_we_set.update(self._ours[0])
        variables_we_set.clear()
        variables_we_set.update(self._ours[1])

    def _sizes_of_new_pools(self) -> dict[str, int]:
        """Pools that took their size from our variables or our mask get the one that they would have chosen."""
        machine, sizes = describe_machine(), {}
        mask = self._masks.get(os.getpid()) or machine.allowed
        for runtime in loaded_runtimes():
            if runtime.key not in self._known and _size_of(runtime) in self._imposed:
                asked = filter(None, (count_in(os.environ.get(name)) for name in runtime.size_variables))
                usual = machine.allowed_physical if runtime.library in ("torch", "mkl") else machine.allowed
                sizes[runtime.key] = next(asked, min(len(usual), len(mask)))
        return sizes


def apply_live(threads: int | None = None, cpus: Cpus | None = None) -> Change:
    sizes = pool_sizes()
    change = Change(_known=set(sizes), _ours=(dict(sizes_we_set), dict(variables_we_set)))
    try:
        if threads:
            change._sizes = sizes
            change._imposed.add(threads)
            change.report += _resize_all(change, threads)
        if cpus:
            narrow = dataclasses.replace(describe_machine(), allowed=cpus)
            change._imposed |= {len(cpus), len(narrow.allowed_physical)}
            change.report += _move_all(change, cpus)
    except BaseException:
        change.undo()
        raise
    return change


def _resize_all(change: Change, threads: int) -> tuple[str, ...]:
    variables = dict.fromkeys(RESIZABLE_SIZES, str(threads))
    change._variables = change_environment(variables)
    variables_we_set.update(variables)
    set_pool_sizes(dict.fromkeys(change._sizes, threads))
    done, report = [], []
    for runtime in loaded_runtimes():
        size = _size_of(runtime)
        if size == threads and runtime.settable:
            sizes_we_set[runtime.key] = threads
            done.append(runtime.library)
        elif size not in (None, threads):
            report.append(f"Could not set {runtime.library}: it stays at {size}. {_way_forward(runtime, threads)}")
    unit = f"{threads} thread{'s' * (threads != 1)}"
    headline = f"Set to {unit}: {', '.join(dict.fromkeys(done))}." if done else "No pool that can be set is loaded yet."
    later = f"OpenMP and BLAS libraries loaded later, and child processes, get {unit} from the environment."
    return (headline, *report, later)


def _way_forward(runtime: Runtime, threads: int) -> str:
    if runtime.library == "torch-interop":
        return f"It can be set once, before its first use: torch.set_num_interop_threads({threads})."
    return f"Start the process with {runtime.size_variables[0]}={threads}."


def _move_all(change: Change, cpus: Cpus) -> tuple[str, ...]:
    change._masks = thread_masks()
    if not change._masks:
        return ("Could not set the affinity: this system has none.",)
    masks = change._masks
    for _ in range(3):  # a thread that is born meanwhile has its creator's old mask
        set_masks(dict.fromkeys(masks, cpus))
        masks = thread_masks()
    moved = sum(mask == cpus for mask in masks.values())
    if moved == len(masks):
        whose = f"all {moved} threads" if PER_THREAD else "the process"
        return (f"Set the affinity of {whose} to CPU {format_cpus(cpus)}.",)
    return (f"Could not move {len(masks) - moved} of {len(masks)} threads to CPU {format_cpus(cpus)}.",)


def _size_of(runtime: Runtime) -> int | None:
    with contextlib.suppress(Exception):
        return runtime.size()
    return None
