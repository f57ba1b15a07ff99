"""How to start another Python like this one. Runs in any process."""

from __future__ import annotations

import sys


def python_program() -> tuple[str, dict[str, str]]:
    """The program that is itself the interpreter, and the variables to add for it.

    In a virtual environment on Windows, `sys.executable` is a launcher, and the interpreter would be its child.
    """
    base = getattr(sys, "_base_executable", sys.executable)
    if sys.platform == "win32" and base != sys.executable:
        return base, {"__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, {}
