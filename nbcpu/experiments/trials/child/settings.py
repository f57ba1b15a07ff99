"""Take on the kernel's live pool sizes and affinity, then the settings that were named. Runs in a trial."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Mapping

from nbcpu.experiments.trials.messages import LiveSettings
from nbcpu.model.cpus import Cpus
from nbcpu.runtimes.control import apply_live, pool_sizes, set_pool_sizes, start_workers
from nbcpu.runtimes.environment import change_environment
from nbcpu.system.affinity import set_masks, thread_masks


def apply_live_settings(live: LiveSettings) -> None:
    sys.argv[:] = live.argv or [""]
    if live.cwd:
        os.chdir(live.cwd)
    if live.cpus:
        apply_live(cpus=live.cpus)
    # Some runtimes read their variables at the first call, and must not see those that the kernel's never saw.
    pool_sizes()
    if live.threads:
        apply_live(threads=live.threads)
    else:
        set_pool_sizes(live.pool_sizes)
    replace_environment(live.environ)
    for path, masks in live.pool_masks.items():
        _place_workers(path, masks)
    if live.mask:
        set_masks({os.getpid(): live.mask})


def replace_environment(environ: Mapping[str, str]) -> None:
    differing = {name for name in {*environ, *os.environ} if environ.get(name) != os.environ.get(name)}
    change_environment({name: environ.get(name) for name in differing})


def _place_workers(path: str, masks: list[Cpus]) -> None:
    """A pool starts its workers at first use, with their creator's mask; the kernel's may have others."""
    before = set(thread_masks())
    start_workers(path)
    workers = sorted(set(thread_masks()) - before)
    if len(workers) <= len(masks) or len(set(masks)) == 1:
        set_masks(dict(zip(workers, itertools.cycle(masks))))
