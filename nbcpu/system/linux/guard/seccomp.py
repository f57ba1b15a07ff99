"""The seccomp filter that suspends calls which change files, and the listener that answers them.

Runs in the supervisor of trials. See seccomp_unotify(2).
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from typing import NamedTuple

from nbcpu.system.linux.syscalls import ARCHITECTURE, last_error, libc, prctl

# Each call's number on x86-64 and on aarch64, which lacks the older forms.
_SUSPENDED = {
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "truncate": (76, 45),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "bind": (49, 200),
    "link": (86, None),
    "linkat": (265, 37),
    "unlink": (87, None),
    "rmdir": (84, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "ioctl": (16, 29),
}
# These reach files in ways that the guard cannot follow. They fail as on an older Linux, so programs fall back.
_UNAVAILABLE = {
    "io_uring_setup": (425, 425),
    "openat2": (437, 437),
    "open_by_handle_at": (304, 265),
    "mount": (165, 40),
    "umount2": (166, 39),
    "move_mount": (429, 429),
    "swapon": (167, 224),
    "acct": (163, 89),
}
_NEWEST_CALL = 462  # mseal. Later ones, such as setxattrat, are unavailable too: any of them might change a file.
_SECCOMP = (317, 277)
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(ARCHITECTURE)

_CHANGING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_FS_IOC_SETFLAGS, _FS_IOC_FSSETXATTR = 0x40086602, 0x401C5820  # chattr's, which work on a read-only descriptor

_LOAD, _IF_EQUAL, _IF_ABOVE, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16  # in struct seccomp_data
_ALLOW, _SUSPEND, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
# For the calls that mostly change nothing: which argument tells, and the tests of it that suspend the call.
_ONLY_IF = {
    "open": (1, [(_IF_ANY_BIT, _CHANGING_FLAGS)]),
    "openat": (2, [(_IF_ANY_BIT, _CHANGING_FLAGS)]),
    "ioctl": (1, [(_IF_EQUAL, _FS_IOC_SETFLAGS), (_IF_EQUAL, _FS_IOC_FSSETXATTR)]),
}

_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_SPEC_ALLOW = 4  # or Linux before 5.16 turns on mitigations, which would slow the trial
_NEW_LISTENER = 8
_WAIT_KILLABLE_RECV = 32  # Linux 5.19: a signal no longer interrupts a call that is being answered
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE, _SYNC_WAKE_UP = 1, 1
_NOTIFICATION = struct.Struct("QI4xi12x6Q")

Instruction = tuple[int, int, int, int]  # the operation, the jumps if true and if false, and the operand


class Call(NamedTuple):
    id: int
    tid: int
    name: str
    arguments: list[int]


class Listener:
    """Creating one filters the calling thread, and every process that it starts, for good.

    Raises OSError where Linux is older than 5.9, or a sandbox does not allow it. The answers raise OSError
    if the caller has been killed or interrupted meanwhile.
    """

    def __init__(self) -> None:
        if _COLUMN is None:
            raise OSError("the write guard knows x86-64 and aarch64 only")
        self._names = {numbers[_COLUMN]: name for name, numbers in _SUSPENDED.items()}
        self._descriptor = _install(_program(_COLUMN), _SECCOMP[_COLUMN])
        with contextlib.suppress(FileNotFoundError):  # there is no such call; before 5.9 the error is another
            self.add_descriptor(Call(0, 0, "", []), self._descriptor, close_on_exec=False)
        with contextlib.suppress(OSError):  # Linux 6.6: hand the caller's CPU straight over, and back
            fcntl.ioctl(self._descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    def fileno(self) -> int:
        """Readable while a call waits to be received."""
        return self._descriptor

    def receive(self) -> Call:
        data = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(self._descriptor, _RECEIVE, data)
        call_id, tid, number, *arguments = _NOTIFICATION.unpack(data)
        return Call(call_id, tid, self._names[number], arguments)

    def allow(self, call: Call) -> None:
        self._send(call, flags=_CONTINUE)

    def fail(self, call: Call, number: int) -> None:
        self._send(call, error=-number)

    def succeed(self, call: Call, value: int = 0) -> None:
        """For a call that the supervisor has made in the caller's place."""
        self._send(call, value=value)

    def add_descriptor(self, call: Call, descriptor: int, *, close_on_exec: bool) -> int:
        """Give the caller a copy, and return its number there."""
        request = bytearray(struct.pack("QIIII", call.id, 0, descriptor, 0, os.O_CLOEXEC if close_on_exec else 0))
        return int(fcntl.ioctl(self._descriptor, _ADD_DESCRIPTOR, request))

    def _send(self, call: Call, value: int = 0, error: int = 0, flags: int = 0) -> None:
        fcntl.ioctl(self._descriptor, _SEND, bytearray(struct.pack("QqiI", call.id, value, error, flags)))


def _program(column: int) -> list[Instruction]:
    unavailable = _return(_FAIL | errno.ENOSYS)
    program = [_load(_ARCH_AT), (_IF_EQUAL, 1, 0, _AUDIT_ARCH[column]), *unavailable]  # 32-bit calls differ
    program += [_load(_NUMBER_AT), *_when(_IF_ABOVE, _NEWEST_CALL, unavailable)]
    for name, numbers in (_SUSPENDED | _UNAVAILABLE).items():
        if (number := numbers[column]) is not None:
            program += _when(_IF_EQUAL, number, unavailable if name in _UNAVAILABLE else _suspend(name))
    return program + _return(_ALLOW)


def _suspend(name: str) -> list[Instruction]:
    if name not in _ONLY_IF:
        return _return(_SUSPEND)
    argument, tests = _ONLY_IF[name]
    checks = [step for test, operand in tests for step in _when(test, operand, _return(_SUSPEND))]
    return [_load(_ARGUMENTS_AT + 8 * argument), *checks, *_return(_ALLOW)]


def _when(test: int, operand: int, then: list[Instruction]) -> list[Instruction]:
    return [(test, 0, len(then), operand), *then]


def _load(offset: int) -> Instruction:
    return _LOAD, 0, 0, offset


def _return(action: int) -> list[Instruction]:
    return [(_RETURN, 0, 0, action)]


def _install(program: list[Instruction], seccomp: int) -> int:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    for flags in (_NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV, _NEW_LISTENER | _SPEC_ALLOW):
        descriptor: int = libc().syscall(*map(ctypes.c_long, (seccomp, _SET_MODE_FILTER, flags)), header)
        if descriptor >= 0:
            return descriptor
    raise last_error()
