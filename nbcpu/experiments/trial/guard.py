"""Stop a run before it changes a file that was already there, and report the files that it creates.

Python's file calls are seen through an audit hook, which forked workers inherit. A few libraries that
write natively are wrapped. Other programs, and Python processes that are not forks, are not covered.
"""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import os
import stat
import sys
from collections.abc import Callable
from typing import Any

from nbcpu.experiments.processes.linux import birth_time

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_LONGEST_PATH = 1024  # on macOS
# For each: the module, the function in it, and the position and the name of the argument that is a path.
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f"),
    ("safetensors.torch", "serialize_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
    ("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where"),
)
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_CACHE_FOLDERS = ("~/.cache", "~/.triton", "~/.nv", "~/Library/Caches")


class WriteRefused(BaseException):
    """No `except Exception` in the cell may swallow it."""


class Guard:
    def __init__(self, notes: int, since: float, allow_writes: bool) -> None:
        self._notes, self._since, self._allow_writes = notes, since, allow_writes
        self._created: set[str] = set()
        self._unwrapped = list(_NATIVE_WRITERS)
        self._exempt = _system_and_cache_folders()

    def install(self) -> None:
        handlers: dict[str, Any] = {
            "open": self._open,
            "import": lambda *_: self._wrap_native_writers(),
            "exec": lambda *_: self._wrap_native_writers(),
            "os.mkdir": lambda path, _, folder: self._create(_resolve(path, folder)),
            "os.link": lambda _, path, __, folder: self._create(_resolve(path, folder)),
            "os.symlink": lambda _, path, folder: self._create(_resolve(path, folder)),
            "os.remove": lambda path, folder: self._change(_resolve(path, folder), "remove"),
            "os.rmdir": lambda path, folder: self._change(_resolve(path, folder), "remove"),
            "shutil.rmtree": lambda path, folder=None: self._change(_resolve(path, folder), "remove"),
            "os.rename": self._rename,
            "os.truncate": lambda path, _: self._write(path),
            "os.chmod": lambda path, *rest: self._change(_resolve(path, rest[-1], follow=True), "change"),
            "os.utime": lambda path, *rest: self._change(_resolve(path, rest[-1], follow=True), "change"),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*arguments)

        self._wrap_native_writers()
        sys.addaudithook(hook)

    def _open(self, path: Any, _: Any, flags: int) -> None:
        if flags & os.O_EXCL:
            self._create(_resolve(path))
        elif flags & _WRITING:
            self._write(path)

    def _write(self, path: Any) -> None:
        if (resolved := _resolve(path, follow=True)) and not os.path.isdir(resolved):
            self._change(resolved, "change")
            self._create(resolved)

    def _rename(self, source: Any, target: Any, source_folder: int | None, target_folder: int | None) -> None:
        old, new = _resolve(source, source_folder), _resolve(target, target_folder)
        self._change(old, "move")
        self._change(new, "replace")
        self._create(new)
        if old and new and os.path.isdir(old):
            for path in [path for path in self._created if path.startswith(old + os.sep)]:
                self._create(new + path.removeprefix(old))

    def _create(self, path: str | None) -> None:
        if path and not os.path.lexists(path) and not self._is_exempt(path):
            self._created.add(path)
            self._note("created", path)

    def _change(self, path: str | None, verb: str) -> None:
        if path and not self._allow_writes and self._is_the_users(path):
            self._note(verb, path)
            raise WriteRefused(f"a re-run may not {verb} {path}")

    def _is_the_users(self, path: str) -> bool:
        try:
            kind = stat.S_IFMT(os.lstat(path).st_mode)
            born = birth_time(path)
        except (OSError, ValueError):
            return False
        if kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) or self._is_exempt(path):
            return False
        return path not in self._created if born is None else born < self._since

    def _is_exempt(self, path: str) -> bool:
        return path.startswith(self._exempt) or "__pycache__" in path or f"{os.sep}torchinductor_" in path

    def _note(self, kind: str, path: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._notes, json.dumps([kind, path]).encode() + b"\n")

    def _wrap_native_writers(self) -> None:
        """Called at each import too: the cell may be the first to import the library."""
        for writer in [writer for writer in self._unwrapped if writer[0] in sys.modules]:
            module, dotted_name, position, keyword = writer
            holder_name, _, name = dotted_name.rpartition(".")
            with contextlib.suppress(AttributeError, ValueError):  # not defined yet
                holder = operator.attrgetter(holder_name)(sys.modules[module]) if holder_name else sys.modules[module]
                wrapper = self._guarded(getattr(holder, name), position, keyword)
                self._unwrapped.remove(writer)
                setattr(holder, name, wrapper)

    def _guarded(self, function: Callable[..., Any], position: int, keyword: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            self._write(arguments[position] if position < len(arguments) else keywords.get(keyword))
            return function(*arguments, **keywords)

        return guarded


def _resolve(path: Any, folder: int | None = None, *, follow: bool = False) -> str | None:
    """The absolute path, or None for an open file. `folder` is the `dir_fd` of the call."""
    try:
        text = os.fsdecode(path)
        if folder is not None and folder >= 0:
            text = os.path.join(_path_of(folder), text)
        if text.startswith(("/dev/fd/", "/dev/std", "/proc/")):
            return None
        parent, name = os.path.split(text.rstrip(os.sep) or text)
        return os.path.realpath(text) if follow else os.path.normpath(os.path.join(os.path.realpath(parent), name))
    except (TypeError, ValueError, OSError):
        return None


def _path_of(descriptor: int) -> str:
    import fcntl  # Windows lacks it, but has no `dir_fd` either

    if hasattr(fcntl, "F_GETPATH"):  # macOS, which has no /proc
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_LONGEST_PATH)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _system_and_cache_folders() -> tuple[str, ...]:
    """Libraries rewrite locks and indexes there at every use. A cache that the user works in is none."""
    named = [*filter(None, map(os.environ.get, _CACHE_VARIABLES)), *map(os.path.expanduser, _CACHE_FOLDERS)]
    caches = [os.path.realpath(folder).rstrip(os.sep) + os.sep for folder in named]
    here = os.path.realpath(".") + os.sep
    return ("/proc/", "/sys/", *(folder for folder in caches if not here.startswith(folder)))
