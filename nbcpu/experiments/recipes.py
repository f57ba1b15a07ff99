"""Write settings as the variables and the code that give them to another kernel. Runs in the kernel."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nbcpu.experiments.trials.jobs import SPLIT, Job, jobs_for
from nbcpu.model.cpus import Cpus
from nbcpu.model.settings import Settings
from nbcpu.model.tuning import JobRecipe, Recipe
from nbcpu.runtimes.environment import start_environment
from nbcpu.runtimes.survey import describe_pools
from nbcpu.runtimes.traits import resize_code
from nbcpu.system import current_system
from nbcpu.system.affinity import thread_masks
from nbcpu.system.describe import describe_machine

_MOVE_ON_LINUX = """for _thread in os.listdir("/proc/self/task"):
    with contextlib.suppress(ProcessLookupError):
        os.sched_setaffinity(int(_thread), {})"""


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


def _code(job: Job, libraries: Collection[str]) -> str:
    """Plain calls, so that the recipe works where nbcpu is not installed."""
    resizing = resize_code(libraries, job.threads) if job.threads else []
    modules, lines = [module for module, _ in resizing], [line for _, line in resizing]
    if job.cpus and current_system().per_thread_affinity:
        modules += ["contextlib", "os"]
        lines.append(_MOVE_ON_LINUX.format(_spell(job.cpus)))
    elif job.cpus and thread_masks():  # macOS has no affinity, so the trials had none either
        modules.append("psutil")
        lines.append(f"psutil.Process().cpu_affinity({list(job.cpus)})")
    return "\n".join([f"import {', '.join(sorted(modules))}", *lines]) if lines else ""


def _spell(cpus: Cpus) -> str:
    is_range = len(cpus) > 4 and cpus == tuple(range(cpus[0], cpus[-1] + 1))
    return f"range({cpus[0]}, {cpus[-1] + 1})" if is_range else str(list(cpus))
