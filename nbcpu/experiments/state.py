"""The kernel's own settings, faults included, and how a new process gets them or others."""

from __future__ import annotations

import contextlib
import os
import random
import sys
from dataclasses import dataclass, field

from nbcpu.experiments.copying.modules import installed_modules
from nbcpu.experiments.jobs import Job
from nbcpu.experiments.messages import Libraries, Live
from nbcpu.experiments.processes.worker import Start
from nbcpu.model.cpus import Cpus
from nbcpu.model.machine import Machine
from nbcpu.model.settings import Settings
from nbcpu.runtimes.control import pool_sizes
from nbcpu.runtimes.owners import owner_of, starting_library
from nbcpu.runtimes.survey import environment_at_load, loaded_runtimes, runtime_paths
from nbcpu.runtimes.variables import UNBOUND, apply_environment, thread_variables, threads_environment
from nbcpu.system.affinity import thread_masks
from nbcpu.system.describe import describe_machine
from nbcpu.system.linux.memory import AddressSpace
from nbcpu.system.sources import has_procfs

# The same in every trial, or the order of a set would change results and timings from process to process.
_HASH_SEED = str(random.SystemRandom().randrange(1, 2**32))
_SIZED_AT_IMPORT = {"numba", "polars"}


@dataclass(frozen=True)
class KernelState:
    machine: Machine
    environ: dict[str, str]
    environ_at_load: dict[str, str]
    libraries: Libraries
    pool_sizes: dict[str, int] = field(default_factory=dict)
    size_variables: dict[str, tuple[str, ...]] = field(default_factory=dict)  # those that each pool reads
    mask: Cpus | None = None
    pool_masks: dict[str, list[Cpus]] = field(default_factory=dict)

    @property
    def is_confined(self) -> bool:
        """Whether a mask or a variable keeps threads from some of the allowed CPUs."""
        narrowed = self.mask not in (None, self.machine.allowed) or bool(self.pool_masks)
        return narrowed or any(name in self.environ_at_load for name in UNBOUND)

    @property
    def load_order_matters(self) -> bool:
        """Whether a library that the cell imports meets other conditions than those loaded at the start."""
        return self.is_confined or thread_variables(self.environ) != thread_variables(self.environ_at_load)

    def start(self, job: Job, libraries: Libraries, *, sized: bool, narrow: bool) -> Start:
        """Unless `sized`, pools start as the kernel's did and are resized, so one process serves every size.
        If `narrow`, the process starts on the job's CPUs; otherwise it moves there, as under the recipe."""
        changes = dict(job.env)
        if job.threads and not sized and _SIZED_AT_IMPORT.isdisjoint(libraries.modules):
            changes = {
                name: value
                for name, value in changes.items()
                if threads_environment(job.threads).get(name, "") != value
            }
        env = {"PYTHONHASHSEED": _HASH_SEED} | apply_environment(_without_inline_plots(self.environ_at_load), changes)
        return Start(env, job.cpus if narrow else None)

    def live(self, job: Job, settings: Settings) -> Live:
        named = settings.env.keys()
        keeps_masks = not job.cpus and named.isdisjoint(UNBOUND)
        binds_anew = job.threads and not self.environ_at_load.keys().isdisjoint(UNBOUND)  # the runtime places them
        return Live(
            environ=apply_environment(_without_inline_plots(self.environ), job.env),
            cwd=self.libraries.cwd,
            argv=tuple(sys.argv),
            pool_sizes={key: n for key, n in self.pool_sizes.items() if named.isdisjoint(self.size_variables[key])},
            threads=job.threads,
            mask=self.mask if keeps_masks else None,
            pool_masks=self.pool_masks if keeps_masks and not binds_anew else {},
            cpus=job.cpus,
        )


def read_state() -> KernelState:
    """Call it on the thread that runs cells."""
    sizes, masks = pool_sizes(), thread_masks()
    return KernelState(
        machine=describe_machine(),
        environ=dict(os.environ),
        environ_at_load=environment_at_load(),
        libraries=Libraries(_cwd(), tuple(map(str, sys.path)), installed_modules(), tuple(runtime_paths())),
        pool_sizes=sizes,
        size_variables={runtime.key: runtime.size_variables for runtime in loaded_runtimes()},
        mask=masks.get(os.getpid()),
        pool_masks=_pool_masks(masks) if len(set(masks.values())) > 1 and has_procfs() else {},
    )


def read_shell_state() -> KernelState:
    """For a command, which shares only the environment and the folder with this process."""
    return KernelState(describe_machine(), dict(os.environ), dict(os.environ), Libraries(_cwd()))


def _pool_masks(masks: dict[int, Cpus]) -> dict[str, list[Cpus]]:
    """Of the pools whose workers do not simply have the main thread's mask."""
    space = AddressSpace(os.getpid())
    space.refresh()
    pools: dict[str, list[Cpus]] = {}
    for tid in sorted(masks.keys() - {os.getpid()}):
        if (path := starting_library(space, tid)) and owner_of("", path) in ("openmp", "openblas"):
            pools.setdefault(path, []).append(masks[tid])
    return {path: found for path, found in pools.items() if set(found) != {masks.get(os.getpid())}}


def _without_inline_plots(environ: dict[str, str]) -> dict[str, str]:
    """A trial has no notebook to draw in."""
    return environ | {"MPLBACKEND": "agg"} if "inline" in environ.get("MPLBACKEND", "") else environ


def _cwd() -> str | None:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None
