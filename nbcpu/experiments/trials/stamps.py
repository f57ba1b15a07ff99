"""Tell whether a file has changed, and remove those that have not. Runs in the kernel and in the supervisor."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable, Mapping

from nbcpu.experiments.trials.messages import Stamp
from nbcpu.system import current_system


def stamps_of(paths: Iterable[str]) -> dict[str, Stamp]:
    """Of those that exist."""
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            status = os.lstat(path)
            # A folder's times move with its entries. A file's ctime moves with any change, and cannot be set back.
            contents = () if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            stamps[path] = (status.st_mode, status.st_ino, *contents)
    return stamps


def unchanged(stamps: Mapping[str, Stamp]) -> set[str]:
    return {path for path, stamp in stamps_of(stamps).items() if stamp == stamps[path]}


def remove_unchanged(stamps: Mapping[str, Stamp]) -> set[str]:
    """Returns what was removed. A file that is open for writing stays, as does a folder that holds anything else."""
    removed, paths = set(), sorted(unchanged(stamps), key=len, reverse=True)
    for path in paths:
        if stat.S_ISDIR(mode := stamps[path][0]) and not mode & stat.S_IWUSR:  # as a copy of a read-only folder is
            with contextlib.suppress(OSError):
                os.chmod(path, mode | stat.S_IWUSR)
    for path in paths:
        mode = stamps[path][0]
        if not (stat.S_ISREG(mode) and current_system().is_open_for_writing(path)):
            with contextlib.suppress(OSError):
                (os.rmdir if stat.S_ISDIR(mode) else os.remove)(path)
                removed.add(path)
    return removed
