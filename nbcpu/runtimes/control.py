"""Change this process's pools and affinity, read them back, and undo it. Runs in the kernel and in trials.

OpenMP's size belongs to the calling thread, so call these on the thread that will do the work.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping

from nbcpu.model.cpus import Cpus, format_cpus
from nbcpu.runtimes.environment import Changes, change_environment, count_in
from nbcpu.runtimes.runtime import Runtime
from nbcpu.runtimes.sources import sizes_we_set, variables_we_set
from nbcpu.runtimes.survey import loaded_runtimes
from nbcpu.runtimes.variables import live_threads_environment, with_limits_raised
from nbcpu.system import current_system
from nbcpu.system.affinity import set_masks, thread_masks
from nbcpu.system.describe import describe_machine


def pool_sizes() -> dict[str, int]:
    """Of the started pools that can be set, by their `key`."""
    return {runtime.key: size for runtime in loaded_runtimes() if runtime.settable and (size := _size_of(runtime))}


def set_pool_sizes(sizes: Mapping[str, int]) -> None:
    for runtime in loaded_runtimes() * 2:  # twice: starting one pool can resize another, as numba's does OpenMP's
        # A needless call is not harmless: torch's starts threads, and cannot be undone.
        if runtime.settable and runtime.key in sizes and _size_of(runtime) not in (None, sizes[runtime.key]):
            with contextlib.suppress(Exception):
                runtime.resize(sizes[runtime.key])


def start_workers(path: str) -> None:
    """Start the threads of the pool in this library, which it would otherwise do at its first job."""
    for runtime in loaded_runtimes():
        if runtime.path == os.path.realpath(path):
            runtime.start_workers()


class Change:
    """What `apply_live` set, as read back, and how to put it back."""

    def __init__(self) -> None:
        self.report: tuple[str, ...] = ()
        self.failures: tuple[str, ...] = ()  # the lines of `report` that say what could not be set
        self._sizes = pool_sizes()
        self._ours = dict(sizes_we_set), dict(variables_we_set)
        self._resized = False
        self._imposed: set[int] = set()  # sizes that a pool loaded meanwhile would take from us
        self._variables: Changes = {}
        self._c_variables: dict[str, str] = {}
        self._masks: dict[int, Cpus] = {}
        self._undo_waiting: list[Callable[[], object]] = []

    def resize(self, threads: int) -> None:
        variables, in_c = with_limits_raised(live_threads_environment(threads)), current_system().c_environment() or {}
        self._resized = True
        self._imposed.add(threads)
        self._c_variables = {name: in_c[name] for name in variables if name in in_c}
        self._variables |= change_environment(variables)
        variables_we_set.update(variables)
        set_pool_sizes(dict.fromkeys(self._sizes, threads))
        sizes = {runtime: _size_of(runtime) for runtime in loaded_runtimes()}
        done = [runtime for runtime, size in sizes.items() if size == threads and runtime.settable]
        at_limit = {each.key: size for each, size in sizes.items() if size and threads > size == each.most_threads()}
        sizes_we_set.update({runtime.key: threads for runtime in done} | at_limit)
        unit, names = f"{threads} thread{'s' * (threads != 1)}", dict.fromkeys(runtime.library for runtime in done)
        self.report += (f"Set to {unit}: {', '.join(names)}." if done else "No pool that can be set is loaded yet.",)
        for runtime, size in sizes.items():
            if size not in (None, threads):
                line = f"Could not set {runtime.library}: it stays at {size}. {runtime.how_to_size(threads)}"
                self._fail(line, matters=not runtime.dormant)
            elif size is None and runtime.size_hint:
                self.report += (f"Could not set {runtime.library}. {runtime.how_to_size(threads)}",)
        self.report += (
            f"OpenMP and BLAS libraries loaded later, and child processes, get {unit} from the environment.",
        )

    def set_waiting(self, policy: str) -> None:
        """The variable is set too, so that children and re-runs wait as this process does."""
        waiting = [runtime for runtime in loaded_runtimes() if runtime.passive]
        for runtime in waiting:
            if undo := runtime.set_waiting(policy):
                self._undo_waiting.append(undo)
                name, value = (runtime.active if policy == "active" else runtime.passive) or ("", "")
                variables = {name: None if policy == "default" else value}
                self._variables = change_environment(variables) | self._variables
                variables_we_set.update(variables)
        policies = {(runtime.library, runtime.waiting().value) for runtime in waiting}
        if done := sorted({library for library, now in policies if now == policy}):
            self.report += (f"The wait policy is {policy} for {', '.join(done)}.",)
        if left := sorted({library for library, now in policies if now not in (None, policy)}):
            self._fail(f"Could not change the wait policy of {', '.join(left)}: it is read once, at loading.")
        elif not done:
            self._fail("Could not change the wait policy: no pool that has one is loaded yet.")

    def move(self, cpus: Cpus) -> None:
        self._imposed |= {len(cpus), len(dataclasses.replace(describe_machine(), allowed=cpus).allowed_physical)}
        self._masks = masks = thread_masks()
        for _ in range(3):  # a thread that is born meanwhile has its creator's old mask
            set_masks(dict.fromkeys(masks, cpus))
            masks = thread_masks()
        if not masks:
            self._fail("Could not set the affinity: this system has none.")
        elif left := sum(mask != cpus for mask in masks.values()):
            self._fail(f"Could not move {left} of {len(masks)} threads to CPU {format_cpus(cpus)}.")
        else:
            whose = f"all {len(masks)} threads" if current_system().per_thread_affinity else "the process"
            self.report += (f"Set the affinity of {whose} to CPU {format_cpus(cpus)}.",)

    def undo(self) -> None:
        if self._masks:
            inherited = self._masks.get(os.getpid(), ())  # for threads born since, which took the narrow mask
            set_masks({tid: self._masks.get(tid, inherited) for tid in thread_masks()})
        for undo in self._undo_waiting:
            undo()
        change_environment(self._variables)
        for name, value in self._c_variables.items():  # `os.environ` does not know what was set through putenv
            os.putenv(name, value)
        set_pool_sizes((self._sizes if self._resized else {}) | self._sizes_of_new_pools())
        sizes_we_set.clear()
        sizes_we_set.update(self._ours[0])
        variables_we_set.clear()
        variables_we_set.update(self._ours[1])

    def _fail(self, line: str, matters: bool = True) -> None:
        self.report += (line.strip(),)
        self.failures += (line.strip(),) * matters

    def _sizes_of_new_pools(self) -> dict[str, int]:
        """Pools that took their size from our variables or our mask get the one that they would have chosen."""
        machine, sizes = describe_machine(), {}
        mask = self._masks.get(os.getpid()) or machine.allowed
        for runtime in loaded_runtimes():
            if runtime.size_variables and runtime.key not in self._sizes and _size_of(runtime) in self._imposed:
                asked = filter(None, (count_in(os.environ.get(name)) for name in runtime.size_variables))
                usual = machine.allowed_physical if runtime.counts_physical_cores else machine.allowed
                sizes[runtime.key] = next(asked, min(len(usual), len(mask)))
        return sizes


def apply_live(threads: int | None = None, cpus: Cpus | None = None, wait: str | None = None) -> Change:
    """If it raises, nothing has changed."""
    change = Change()
    try:
        if threads:
            change.resize(threads)
        if cpus:
            change.move(cpus)
        if wait:
            change.set_waiting(wait)
    except BaseException:
        change.undo()
        raise
    return change


def _size_of(runtime: Runtime) -> int | None:
    with contextlib.suppress(Exception):
        return runtime.size()
    return None
