"""python no_perf.py COMMAND...: run it with perf_event_open refused, as a default container does."""

import ctypes
import errno
import os
import struct
import sys

WITHOUT_PERF = [sys.executable, "-IS", __file__]
PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}


def refuse_perf():
    """For this thread, and all that it starts from now on."""
    number, fail, allow = PERF_EVENT_OPEN[os.uname().machine], 0x00050000 | errno.EPERM, 0x7FFF0000
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, fail), (0x06, 0, 0, allow)]  # load, compare, return
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    header, prctl = struct.pack("HP", len(steps), ctypes.addressof(program)), ctypes.CDLL(None).prctl
    if prctl(38, 1, 0, 0, 0) or prctl(22, 2, header, 0, 0):  # no new privileges; set the filter
        sys.exit("seccomp is not allowed here")


if __name__ == "__main__":
    refuse_perf()
    os.execvp(sys.argv[1], sys.argv[1:])
