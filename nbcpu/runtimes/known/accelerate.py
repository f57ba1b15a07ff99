"""Apple's Accelerate, the BLAS of NumPy's and torch's wheels for macOS. Runs in any process.

It borrows the system's threads for each call, and no function tells or sets how many. Only its variable limits them.
"""

from __future__ import annotations

import os

from nbcpu.model.threads import Ignored, Origin, Source
from nbcpu.runtimes.environment import count_in, start_environment
from nbcpu.runtimes.files import is_named
from nbcpu.runtimes.runtime import Runtime
from nbcpu.runtimes.sources import from_variables
from nbcpu.system import current_system

_MAXIMUM = "VECLIB_MAXIMUM_THREADS"


class Accelerate(Runtime):
    library, title, order, size_variables = "accelerate", "Accelerate", 23, (_MAXIMUM,)
    is_blas = sized_at_import = True

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def find(cls) -> list[Runtime]:
        named = (path for path in current_system().loaded_libraries() if is_named("libblas", path))
        return [cls(path) for path in named if "vecLib.framework" in path.split("/")]

    def size(self) -> int | None:
        """Known only from a variable that has not changed, since nothing tells when it was read."""
        asked = count_in(os.environ.get(_MAXIMUM))
        return (
            min(asked, os.cpu_count() or 1) if asked and asked == count_in(start_environment().get(_MAXIMUM)) else None
        )

    def explain_size(self, size: int | None) -> tuple[Source, list[Ignored]]:
        unknown = Source(Origin.OTHER, f"unknown: it chooses for each call, up to {_MAXIMUM}")
        return from_variables(os.environ, _MAXIMUM) if size else unknown, []
