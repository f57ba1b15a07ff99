"""`%load_ext nbcpu` and `%unload_ext nbcpu`. Runs in the kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbcpu.api.threads import remember_start
from nbcpu.notebook.awaiting import AwaitTransformer
from nbcpu.notebook.magics import MAGICS, make_magic, shut_down

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def load(shell: InteractiveShell) -> None:
    _unregister(shell)
    remember_start()
    for name, kind in MAGICS:
        shell.register_magic_function(make_magic(shell, name), kind, name)
    shell.input_transformers_post.append(AwaitTransformer(shell))


def unload(shell: InteractiveShell) -> None:
    _unregister(shell)
    shut_down()


def _unregister(shell: InteractiveShell) -> None:
    for name, kind in MAGICS:
        registered = shell.magics_manager.magics[kind]
        if getattr(registered.get(name), "__module__", None) == make_magic.__module__:
            del registered[name]
    transformers = shell.input_transformers_post
    transformers[:] = [other for other in transformers if type(other).__module__ != AwaitTransformer.__module__]
