"""Whether a Python has a GIL. Runs in any process."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping

FREE_THREADED_BUILD = "t" in getattr(sys, "abiflags", "")
# The end of the path of a free-threaded Python's program, library or extension.
_FREE_THREADED = re.compile(r"(python3\.?\d+t|\.cp(ython-)?3\d+t-[\w-]+)(\.(so[.\d]*|dylib|dll|exe|pyd))?$")


def is_free_threaded() -> bool:
    """Whether this process runs without a GIL now. An import can turn it on, for good."""
    return not getattr(sys, "_is_gil_enabled", lambda: True)()


def may_be_free_threaded(libraries: Iterable[str], env: Mapping[str, str]) -> bool:
    """For another process, by the files that it has mapped and its starting environment."""
    ours = os.path.realpath(sys.executable) if FREE_THREADED_BUILD else None  # its name need not tell
    return env.get("PYTHON_GIL") != "1" and any(path == ours or _FREE_THREADED.search(path) for path in libraries)
