"""Turn settings into what each process gets. Trials and recipes are made from the same answer."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nbcpu.experiments.room import visible_gpus
from nbcpu.machine.affinity import resolve
from nbcpu.machine.describe import describe_machine
from nbcpu.model.cpus import Cpus
from nbcpu.model.machine import Machine
from nbcpu.model.settings import Settings
from nbcpu.model.tuning import JobRecipe, Recipe
from nbcpu.pools.survey import describe_pools
from nbcpu.pools.variables import Changes, apply_environment, environment_for, start_environment

SPLIT = "split"  # the affinity under which each job has its own share of the CPUs

_RESIZERS = {
    "torch": ("torch", "torch.set_num_threads({})"),
    "numba": ("numba", "numba.set_num_threads({})"),
    "opencv": ("cv2", "cv2.setNumThreads({})"),
    "pyarrow": ("pyarrow", "pyarrow.set_cpu_count({})"),
    "numexpr": ("numexpr", "numexpr.set_num_threads({})"),
}
_MOVE_ON_LINUX = """for _thread in os.listdir("/proc/self/task"):
    with contextlib.suppress(ProcessLookupError):
        os.sched_setaffinity(int(_thread), {})"""
# What libgomp picks for itself when it starts with more threads than CPUs. Moved there later, it would not know.
_CROWDED_SPIN_COUNTS = {"": "100", "active": "1000"}


@dataclass(frozen=True)
class Job:
    """The settings of one process."""

    env: Changes
    threads: int | None
    cpus: Cpus | None


def jobs_for(settings: Settings, machine: Machine, environ: Mapping[str, str], pool_size: int | None) -> list[Job]:
    """`pool_size` is that of the largest pool where `settings` name none. It is None if the process starts narrow."""
    if settings.affinity == SPLIT:
        shares: Sequence[Cpus | None] = split_cpus(machine, settings.jobs)
    else:
        shares = [resolve(settings.affinity, machine) if settings.affinity else None] * settings.jobs
    gpus = visible_gpus() if settings.jobs > 1 else []
    jobs = []
    for index, cpus in enumerate(shares):
        env = environment_for(settings)
        if pool_size and cpus and (settings.threads or pool_size) > len(cpus) != len(machine.allowed):
            env = env | _crowded(apply_environment(environ, env))
        if settings.jobs > 1:
            env["NBCPU_JOB"] = str(index)
        if len(gpus) > 1:
            env["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        jobs.append(Job(env, settings.threads, cpus))
    return jobs


def split_cpus(machine: Machine, count: int) -> list[Cpus]:
    """Equal shares that keep the CPUs of a core, a socket and a node together."""
    places = {place.cpu: (place.node or 0, place.socket or 0, place.core or 0) for place in machine.cpus}
    ordered = sorted(machine.allowed, key=lambda cpu: (places.get(cpu, ()), cpu))
    size = max(1, len(ordered) // count)
    starts = (index * size % len(ordered) for index in range(count))
    return [tuple(sorted(ordered[start : start + size])) for start in starts]


def recipe_for(settings: Settings, jobs: Sequence[Job], libraries: Collection[str]) -> Recipe:
    """`libraries` are the pools that the workload loads."""
    each = tuple(JobRecipe(job.env, _code(job, libraries)) for job in jobs)
    if len(jobs) == 1:
        return Recipe(each[0].env, each[0].code, dict(settings.params))
    shared = Job({}, settings.threads, jobs[0].cpus if settings.affinity != SPLIT else None)
    env = {name: value for name, value in jobs[0].env.items() if all(job.env.get(name, "") == value for job in jobs)}
    return Recipe(env, _code(shared, libraries), dict(settings.params), each)


def lines_for(settings: Settings) -> Recipe:
    """The variables for a new kernel's start, and the code to run in it, that give these settings."""
    pools = describe_pools()
    largest = max((pool.threads or 1 for pool in pools if pool.settable), default=1)
    jobs = jobs_for(settings, describe_machine(), start_environment(), largest)
    return recipe_for(settings, jobs, {pool.library for pool in pools if pool.settable})


def _crowded(environ: Mapping[str, str]) -> Changes:
    count = _CROWDED_SPIN_COUNTS.get(environ.get("OMP_WAIT_POLICY", "").strip().lower())
    return {"GOMP_SPINCOUNT": count} if count and "GOMP_SPINCOUNT" not in environ else {}


def _code(job: Job, libraries: Collection[str]) -> str:
    """Plain calls, so that the recipe works where nbcpu is not installed."""
    modules, lines = [], []
    if job.threads:
        for module, call in (_RESIZERS[library] for library in _RESIZERS if library in libraries):
            modules.append(module)
            lines.append(call.format(job.threads))
        if set(libraries) - _RESIZERS.keys():
            modules.append("threadpoolctl")
            lines.append(f"_limits = threadpoolctl.threadpool_limits({job.threads})")
    if job.cpus and sys.platform == "linux":
        modules += ["contextlib", "os"]
        lines.append(_MOVE_ON_LINUX.format(_spell(job.cpus)))
    elif job.cpus:
        modules.append("psutil")
        lines.append(f"psutil.Process().cpu_affinity({list(job.cpus)})")
    return "\n".join([f"import {', '.join(sorted(modules))}", *lines]) if lines else ""


def _spell(cpus: Cpus) -> str:
    is_range = len(cpus) > 4 and cpus == tuple(range(cpus[0], cpus[-1] + 1))
    return f"range({cpus[0]}, {cpus[-1] + 1})" if is_range else str(list(cpus))
