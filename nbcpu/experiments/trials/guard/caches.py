"""The folders in which libraries rewrite locks, indexes and compiled code at every use, so that no guard covers them.

Runs in the supervisor, and under the best-effort guard in a trial.
"""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import tempfile
from collections.abc import Mapping

_FOLDERS = ("~/.cache", "~/Library/Caches", "~/.triton", "~/.nv", "~/.cupy", "~/.ipython/numba_cache")
# Each variable, and the caches in the folder that it names. A library's home may hold the user's data as well.
_VARIABLES = {
    "HF_HOME": ("hub", "datasets", "xet", "modules", "assets", "metrics", "evaluate"),
    "TORCH_HOME": ("hub", "kernels"),
    **dict.fromkeys(("XDG_CACHE_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE"), ("",)),
    **dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"), ("",)),
    **dict.fromkeys(("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX"), ("",)),
}
# Compiled code beside its source, and the mark that an OpenMP runtime left in an earlier process with the same id.
_ANYWHERE = re.compile(r"[/\\]__pycache__([/\\][^/\\]+)?$|^/dev/shm/__KMP_REGISTERED_LIB_\d+_\d+$")


class Caches:
    """`path in caches`, for a real path. A folder that holds the working directory or the home is no cache."""

    def __init__(self, environ: Mapping[str, str], cwd: str | None) -> None:
        named = [
            os.path.join(environ[name], part) for name in _VARIABLES if environ.get(name) for part in _VARIABLES[name]
        ]
        with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
            named.append(os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}"))
        here = cwd or os.sep
        folders = {_real_folder(here, folder) for folder in (*_FOLDERS, *named)}
        users = [_real_folder(here, folder) for folder in (".", "~", tempfile.gettempdir())]
        self._folders = tuple(folder for folder in folders if not any(own.startswith(folder) for own in users))

    def __contains__(self, path: str) -> bool:
        return (path + os.sep).startswith(self._folders) or bool(_ANYWHERE.search(path))


def _real_folder(cwd: str, folder: str) -> str:
    return os.path.join(os.path.realpath(os.path.join(cwd, os.path.expanduser(folder))), "")
