"""The thread whose call is suspended: its memory, and the file that a path means to it.

Runs in the supervisor of trials. `os.path.realpath` would not do: the caller has its own working directory,
descriptors and `/proc/self`.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import re
import stat
from typing import NamedTuple

CURRENT_FOLDER = -100  # AT_FDCWD
_LONGEST_PATH = 4096
_MOST_LINKS = 40


class UnreadableError(Exception):
    """The caller has made itself undumpable, as programs that hold keys do."""


class Target(NamedTuple):
    path: str  # absolute and real; text such as `pipe:[12]` for what is no file
    status: os.stat_result | None  # None if nothing has this name
    descriptor: int  # O_PATH: of the file or, if there is none, of its folder

    @property
    def handle(self) -> str:
        """A path that leads the supervisor there, even if it may not enter the folders above."""
        base = f"/proc/self/fd/{self.descriptor}"
        return base if self.status else f"{base}/{os.path.basename(self.path)}"


class Caller:
    """For one call. A method raises the OSError that the call itself would fail with."""

    def __init__(self, tid: int) -> None:
        self._tid = tid
        self._opened: list[int] = []

    def close(self) -> None:
        for descriptor in self._opened:
            os.close(descriptor)

    def read(self, address: int, size: int) -> bytes:
        """Short where the mapping ends."""
        try:
            return os.pread(self._open_own("mem", os.O_RDONLY), size, address)
        except (OSError, OverflowError):
            raise _error(errno.EFAULT) from None

    def text(self, address: int) -> str:
        text, terminated, _ = self.read(address, _LONGEST_PATH).partition(b"\0")
        if not terminated:
            raise _error(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def umask(self) -> int | None:
        """None if it has changed its user or group, so that the supervisor cannot create a file in its place."""
        status = os.read(self._open_own("status", os.O_RDONLY), 1024)
        found = re.search(rb"\nUmask:\t(\d+)\n.*\nUid:.*\t(\d+)\nGid:[^\n]*\t(\d+)\n", status, re.DOTALL)
        return int(found[1], 8) if found and (int(found[2]), int(found[3])) == (os.geteuid(), os.getegid()) else None

    def open_file(self, descriptor: int) -> Target:
        return _existing(self._open_start(descriptor))

    def resolve(self, folder: int, path: str, *, follow: bool) -> Target:
        """As path_resolution(7) has it. `follow` is about a symbolic link in the last place."""
        if not path:
            raise _error(errno.ENOENT)
        here = self._open_own("root") if path.startswith("/") else self._open_start(folder)
        names, links = _names(path), 0
        follow = follow or path.endswith("/")
        while names:
            name = names.pop()
            try:
                found = self._open(name, os.O_PATH | os.O_NOFOLLOW, here)
            except FileNotFoundError:
                if names:
                    raise
                return Target(os.path.join(_path_of(here), name), None, here)
            status = os.fstat(found)
            if not stat.S_ISLNK(status.st_mode) or not (names or follow):
                here = found
            elif (links := links + 1) > _MOST_LINKS:
                raise _error(errno.ELOOP)
            elif status.st_dev != _procfs_device():
                text = os.readlink(name, dir_fd=here)
                here = self._open_own("root") if text.startswith("/") else here
                names += _names(text)
            else:  # these lead to an open file, not to a name, so only Linux can follow them
                here = self._open(str(self._tid) if name in ("self", "thread-self") else name, os.O_PATH, here)
        return _existing(here)

    def _open_start(self, descriptor: int) -> int:
        number = ctypes.c_int(descriptor).value  # the register's upper half is arbitrary
        try:
            return self._open_own("cwd" if number == CURRENT_FOLDER else f"fd/{number}")
        except FileNotFoundError:
            raise _error(errno.EBADF) from None

    def _open_own(self, name: str, flags: int = os.O_PATH) -> int:
        try:
            return self._open(f"/proc/{self._tid}/{name}", flags)
        except PermissionError:
            raise UnreadableError from None

    def _open(self, path: str, flags: int, folder: int | None = None) -> int:
        self._opened.append(os.open(path, flags, dir_fd=folder))
        return self._opened[-1]


def _names(path: str) -> list[str]:
    """The first comes last."""
    return [name for name in reversed(path.split("/")) if name]


def _existing(descriptor: int) -> Target:
    return Target(_path_of(descriptor), os.fstat(descriptor), descriptor)


def _path_of(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


@functools.cache
def _procfs_device() -> int:
    return os.stat("/proc/self").st_dev


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
