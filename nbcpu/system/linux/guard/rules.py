"""Answer one suspended call. Runs in the supervisor of trials.

The supervisor creates new files itself, in the caller's place and exclusively. That is the proof that a file is the
trial's: had the call simply gone on, a file of the user's could have appeared under the same name first.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
import struct
from collections.abc import Callable, Iterator

from nbcpu.system.linux.guard.caller import CURRENT_FOLDER, Caller, Target
from nbcpu.system.linux.guard.ownership import Ownership
from nbcpu.system.linux.guard.seccomp import Call, Listener
from nbcpu.system.write_guard import Change, Policy, Refusal

_AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW, _AT_EMPTY_PATH = 0x100, 0x400, 0x1000
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2
# Settings of Linux's, and the nodes that NVIDIA's driver makes and repairs whenever CUDA starts.
_NOT_DATA = ("/proc/", "/sys/", "/dev/nvidia", "/dev/char/")
_SQLITE_HEADER, _LMDB_LOCK_HEADER = b"SQLite format 3\0", struct.pack("I", 0xBEEFC0DE)
_SAME_ID = 0xFFFFFFFF  # chown's -1


class RefusedError(Exception):
    def __init__(self, change: Change, path: str) -> None:
        self.refusal = Refusal(change, path)


class Answer:
    """`give` answers, or raises RefusedError, or the OSError with which the call must fail."""

    def __init__(self, call: Call, caller: Caller, listener: Listener, own: Ownership, policy: Policy) -> None:
        self._call, self._caller, self._listener, self._own, self._policy = call, caller, listener, own, policy

    def give(self) -> None:
        a, b, c, d, e, _ = self._call.arguments  # in the order of each call's manual page
        here, find, open_file = CURRENT_FOLDER, self._find, self._caller.open_file
        match self._call.name:
            case "open":
                self._open(here, a, b, c)
            case "creat":
                self._open(here, a, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, b)
            case "openat":
                self._open(a, b, c, d)
            case "mkdir":
                self._make(find(here, a), lambda path: os.mkdir(path, b & 0o7777))
            case "mkdirat":
                self._make(find(a, b), lambda path: os.mkdir(path, c & 0o7777))
            case "mknod":
                self._make(find(here, a), lambda path: os.mknod(path, b & 0xFFFF, c & 0xFFFFFFFF))
            case "mknodat":
                self._make(find(a, b), lambda path: os.mknod(path, c & 0xFFFF, d & 0xFFFFFFFF))
            case "symlink":
                self._make(find(here, b), lambda path: os.symlink(self._caller.text(a), path))
            case "symlinkat":
                self._make(find(b, c), lambda path: os.symlink(self._caller.text(a), path))
            case "bind":
                self._bind(self._caller.read(b, min(c & 0xFFFFFFFF, 128)))
            case "link":
                self._link(find(here, a), find(here, b))
            case "linkat":
                self._link(find(a, b, e & _AT_SYMLINK_FOLLOW, e & _AT_EMPTY_PATH), find(c, d))
            case "unlink" | "rmdir":
                self._remove(find(here, a))
            case "unlinkat":
                self._remove(find(a, b))
            case "rename":
                self._rename(find(here, a), find(here, b), 0)
            case "renameat":
                self._rename(find(a, b), find(c, d), 0)
            case "renameat2":
                self._rename(find(a, b), find(c, d), e)
            case "truncate":
                self._alter(find(here, a, follow=True), Change.WRITE)
            case "chmod":
                self._set_mode(find(here, a, follow=True), b)
            case "fchmod":
                self._set_mode(open_file(a), b)
            case "fchmodat":
                self._set_mode(find(a, b, follow=True), c)
            case "fchmodat2":
                self._set_mode(find(a, b, ~d & _AT_SYMLINK_NOFOLLOW, d & _AT_EMPTY_PATH), c)
            case "chown" | "lchown":
                self._set_owner(find(here, a, follow=self._call.name == "chown"), b, c)
            case "fchown":
                self._set_owner(open_file(a), b, c)
            case "fchownat":
                self._set_owner(find(a, b, ~e & _AT_SYMLINK_NOFOLLOW, e & _AT_EMPTY_PATH), c, d)
            case "utime" | "utimes" | "setxattr" | "removexattr":
                self._alter(find(here, a, follow=True))
            case "lsetxattr" | "lremovexattr":
                self._alter(find(here, a))
            case "fsetxattr" | "fremovexattr" | "ioctl":
                self._alter(open_file(a))
            case "futimesat":
                self._alter(find(a, b, follow=True) if b else open_file(a))
            case "utimensat":
                self._alter(find(a, b, ~d & _AT_SYMLINK_NOFOLLOW, d & _AT_EMPTY_PATH) if b else open_file(a))
            case name:
                raise NotImplementedError(name)

    def _find(self, folder: int, address: int, follow: int = False, may_be_empty: int = False) -> Target:
        path = self._caller.text(address)
        if may_be_empty and not path:
            return self._caller.open_file(folder)
        return self._caller.resolve(folder, path, follow=bool(follow))

    def _open(self, folder: int, address: int, flags: int, mode: int) -> None:
        flags &= 0x7FFFFFFF
        if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:  # the one cannot write, the other has no name
            return self._allow()
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        target = self._find(folder, address, follow=not (exclusive or flags & os.O_NOFOLLOW))
        if target.status is None:
            return self._create(target, flags, mode) if flags & os.O_CREAT else self._fail(errno.ENOENT)
        if exclusive:
            return self._fail(errno.EEXIST)
        writes = bool(flags & (os.O_WRONLY | os.O_RDWR))
        holds_data = stat.S_IFMT(target.status.st_mode) in (stat.S_IFREG, stat.S_IFBLK)
        if holds_data and (writes or flags & os.O_TRUNC) and not self._may_change(target.path, target.status):
            return self._open_read_only(target, target.status, flags)
        self._own.expect(target.status, writers=writes)
        return self._allow()

    def _open_read_only(self, target: Target, status: os.stat_result, flags: int) -> None:
        """Refuses, unless it is a file that programs open for writing merely to read it or to lock it."""
        if not os.access(target.handle, os.W_OK, effective_ids=True):  # it fails anyway, which the caller may expect
            return self._fail(errno.EROFS if os.statvfs(target.handle).f_flag & os.ST_RDONLY else errno.EACCES)
        if flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND) and (database := _database(target.path)):
            self._policy.opened_read_only(database)
            return self._fail(errno.EROFS)  # the library then does without, and any write is its error
        if not (flags & os.O_RDWR and target.path.endswith(".lock") and not status.st_size):
            raise RefusedError(Change.WRITE, target.path)
        self._policy.opened_read_only(target.path)
        with open(target.handle, "rb", buffering=0) as file:  # flock needs no more, and it is the real lock
            number = self._listener.add_descriptor(self._call, file.fileno(), close_on_exec=bool(flags & os.O_CLOEXEC))
        return self._listener.succeed(self._call, number)

    def _create(self, target: Target, flags: int, mode: int) -> None:
        if not self._take_on_umask(target):
            return self._allow()
        try:
            descriptor = os.open(target.handle, flags | os.O_EXCL, mode & 0o7777)
        except FileExistsError:  # it has appeared just now
            return self.give()
        with _undone_on_failure(target):
            try:
                self._own.add(target.path, target.handle, writers=bool(flags & (os.O_WRONLY | os.O_RDWR)))
                number = self._listener.add_descriptor(self._call, descriptor, close_on_exec=bool(flags & os.O_CLOEXEC))
            finally:
                os.close(descriptor)  # before the caller goes on: a file that is open for writing cannot be executed
            return self._listener.succeed(self._call, number)

    def _make(self, target: Target, make: Callable[[str], None]) -> None:
        if target.status:
            return self._fail(errno.EEXIST)
        if not self._take_on_umask(target):
            return self._allow()
        make(target.handle)
        with _undone_on_failure(target):
            self._own.add(target.path, target.handle)
            return self._listener.succeed(self._call)

    def _take_on_umask(self, target: Target) -> bool:
        """False if the caller is to create the file itself, which then does not count as the trial's."""
        umask = self._caller.umask() if self._is_tracked(target) else None
        if umask is not None:
            os.umask(umask)
        return umask is not None

    def _bind(self, address: bytes) -> None:
        if address[:2] == struct.pack("H", socket.AF_UNIX) and (path := address[2:].partition(b"\0")[0]):
            target = self._caller.resolve(CURRENT_FOLDER, os.fsdecode(path), follow=False)
            if target.status is None and self._is_tracked(target):
                self._own.add_socket(target.path)
        self._allow()

    def _link(self, old: Target, new: Target) -> None:
        if new.status:
            return self._fail(errno.EEXIST)
        status = self._check(old, Change.LINK)
        if _is_deleted(old.path, status) and self._is_tracked(new):  # made with O_TMPFILE, and now given a name
            self._own.add(new.path, old.handle, writers=1, follow=True)
        self._own.expect(status, changes=1, path=new.path if self._is_tracked(new) else None)
        return self._allow()

    def _remove(self, target: Target) -> None:
        if target.status and stat.S_ISDIR(target.status.st_mode) and _has_entries(target):
            return self._fail(errno.ENOTEMPTY)  # `os.removedirs` climbs until it gets this
        return self._alter(target, Change.REMOVE)

    def _rename(self, old: Target, new: Target, flags: int) -> None:
        if new.status and flags & _RENAME_NOREPLACE:
            return self._fail(errno.EEXIST)
        moves = list(self._moves(old, new))
        if flags & _RENAME_EXCHANGE:
            moves += self._moves(new, old)
        if new.status:
            self._own.expect(self._check(new, Change.REPLACE), changes=1)
        self._own.expect(moves[0][0], changes=1)
        for status, path in moves if self._is_tracked(new) else ():
            self._own.expect(status, path=path)
        return self._allow()

    def _moves(self, old: Target, new: Target) -> Iterator[tuple[os.stat_result, str]]:
        """Each file that would move, with its new path. The user may have saved one in a folder of the trial's."""
        status = self._check(old, Change.MOVE)
        yield status, new.path
        for folder, folders, files in os.walk(old.path) if stat.S_ISDIR(status.st_mode) else ():
            for path in (os.path.join(folder, name) for name in folders + files):
                if not self._may_change(path, inner := os.lstat(path)):
                    raise RefusedError(Change.MOVE, path)
                yield inner, new.path + path.removeprefix(old.path)

    def _set_mode(self, target: Target, mode: int) -> None:
        if target.status and stat.S_IMODE(target.status.st_mode) == mode & 0o7777:
            return self._listener.succeed(self._call)  # nothing would change
        return self._alter(target)

    def _set_owner(self, target: Target, user: int, group: int) -> None:
        """Under root, SQLite gives its files the owner that they have, even for a query."""
        user, group, status = user & _SAME_ID, group & _SAME_ID, target.status
        if status and user in (status.st_uid, _SAME_ID) and group in (status.st_gid, _SAME_ID):
            return self._listener.succeed(self._call)
        return self._alter(target)

    def _alter(self, target: Target, change: Change = Change.ATTRIBUTES) -> None:
        self._own.expect(self._check(target, change), changes=change is not Change.WRITE)
        self._allow()

    def _check(self, target: Target, change: Change) -> os.stat_result:
        if target.status is None:
            raise FileNotFoundError(errno.ENOENT, target.path)
        if not self._may_change(target.path, target.status):
            raise RefusedError(change, target.path)
        return target.status

    def _may_change(self, path: str, status: os.stat_result) -> bool:
        has_no_name = _is_deleted(path, status) or not path.startswith("/")
        return self._own.owns(path, status) or has_no_name or self._is_free(path)

    def _is_free(self, path: str) -> bool:
        return path.startswith(_NOT_DATA) or self._policy.is_cache(path)

    def _is_tracked(self, target: Target) -> bool:
        """A new file in a cache stays there, unless it is in a folder of the trial's, as `__pycache__` can be."""
        if not self._is_free(target.path):
            return True
        folder = os.path.dirname(target.path)
        return self._own.owns(folder, os.lstat(folder))

    def _allow(self) -> None:
        self._listener.allow(self._call)

    def _fail(self, number: int) -> None:
        self._listener.fail(self._call, number)


@contextlib.contextmanager
def _undone_on_failure(target: Target) -> Iterator[None]:
    """An interrupted caller tries again, and must not find that the file exists."""
    try:
        yield
    except OSError:
        (os.rmdir if stat.S_ISDIR(os.lstat(target.handle).st_mode) else os.unlink)(target.handle)
        raise


def _has_entries(folder: Target) -> bool:
    with contextlib.suppress(OSError), os.scandir(folder.handle) as entries:
        return any(entries)
    return False


def _is_deleted(path: str, status: os.stat_result) -> bool:
    """Neither sign is enough alone: a FUSE file system need not count links, and any name may end like this."""
    return not status.st_nlink and path.endswith(" (deleted)")


def _database(path: str) -> str | None:
    """The SQLite database that this file is or belongs to, or the file itself if it is LMDB's table of readers."""
    database = path.removesuffix("-wal").removesuffix("-shm")
    with contextlib.suppress(OSError), open(os.open(database, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        if file.read(len(_SQLITE_HEADER)).startswith((_SQLITE_HEADER, _LMDB_LOCK_HEADER)):
            return database
    return None
