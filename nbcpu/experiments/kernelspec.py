"""Install a Jupyter kernel that starts with a recipe. Runs in the kernel."""

from __future__ import annotations

import json
import re
import sys
import tempfile
from pathlib import Path

from nbcpu.model.errors import BadValueError, NbcpuError
from nbcpu.model.tuning import Recipe

# A spec's `env` cannot unset a variable, and the recipe's code must run too, so the kernel starts through this.
# On Windows exec would end the process that Jupyter watches.
_LAUNCHER = """import json, os, runpy, sys
for name in json.loads(sys.argv[1]): os.environ.pop(name, None)
if hasattr(os, "fork"): os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
del sys.argv[:3]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)"""
_MARK = "nbcpu"


def install_kernel(recipe: Recipe, name: str = "nbcpu-tuned") -> str:
    """Install it for this user, and return its folder. It replaces only a kernel that was installed this way."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name := name.strip().lower()):
        raise BadValueError(f"a kernel's name may hold letters, digits, '.', '_' and '-', unlike {name!r}")
    try:
        from jupyter_client.kernelspec import KernelSpecManager
    except ImportError:
        raise NbcpuError("Installing a kernel needs jupyter_client: `pip install ipykernel`.") from None
    manager = KernelSpecManager()
    try:
        if name in manager.find_kernel_specs() and _MARK not in manager.get_kernel_spec(name).metadata:
            raise NbcpuError(f"A kernel named {name} exists, and is not nbcpu's. Choose another name.")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder).chmod(0o755)
            Path(folder, "kernel.json").write_text(json.dumps(_spec(recipe, name), indent=1))
            return str(manager.install_kernel_spec(folder, name, user=True))
    except OSError as error:
        raise NbcpuError(f"Cannot install the kernel: {error}") from None


def _spec(recipe: Recipe, name: str) -> dict[str, object]:
    unset = sorted(variable for variable, value in recipe.env.items() if value is None)
    launcher = ["-c", _LAUNCHER, json.dumps(unset)] if unset else []
    start_up = [f"--IPKernelApp.exec_lines={recipe.code}"] if recipe.code else []
    return {
        "argv": [sys.executable, *launcher, "-m", "ipykernel_launcher", *start_up, "-f", "{connection_file}"],
        "display_name": f"Python ({name})",
        "language": "python",
        # Jupyter expands $NAME in these values.
        "env": {variable: value.replace("$", "$$") for variable, value in recipe.env.items() if value is not None},
        "metadata": {_MARK: True},
    }
