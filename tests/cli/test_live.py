"""The live view of `run` and `attach`, on a real pseudo-terminal whose screen pyte keeps."""

import contextlib
import fcntl
import os
import pty
import select
import shlex
import signal
import struct
import termios
import time

import psutil
import pyte
import pytest

from tests.cli.shell import NBCPU, python, started

pytestmark = pytest.mark.live

TITLE = "cores in use"
TALKER = """
for n in range(30): print('before', n)
print('name? ', end='', flush=True)
name = input()
for n in range(30): print('after', n, name)
input()
raise SystemExit(7)
"""


class Screen(pyte.HistoryScreen):
    """A terminal of 24 rows, with a command on it."""

    def __init__(self, master):
        super().__init__(80, 24, history=1000)
        self.master, self._stream = master, pyte.ByteStream(self)
        self.set_size(24, 80)

    def set_size(self, rows, columns):
        self.resize(rows, columns)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    @property
    def text(self):
        """With what has scrolled away."""
        gone = ("".join(row[at].data for at in range(self.columns)) for row in self.history.top)
        return "\n".join(line.rstrip() for line in (*gone, *self.display))

    @property
    def is_restored(self):
        return self.margins in (None, (0, self.lines - 1)) and TITLE not in self.text

    def type(self, keys):
        os.write(self.master, keys.encode())

    def until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, self.text
            if select.select([self.master], [], [], 0.05)[0]:
                with contextlib.suppress(OSError):  # how a terminal says that it was closed
                    self._stream.feed(os.read(self.master, 1 << 16))

    def wait_for(self, text):
        self.until(lambda: text in self.text)


@contextlib.contextmanager
def on_screen(argv):
    master, slave = pty.openpty()
    screen, streams = Screen(master), dict.fromkeys(("stdin", "stdout", "stderr"), slave)
    env = {"TERM": "xterm", "PS1": "$ ", "ENV": ""}
    try:
        with started(argv, env, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0), **streams) as process:
            yield process, screen
    finally:
        os.close(master)
        os.close(slave)


def test_the_command_keeps_its_input_and_output_and_the_view_leaves_no_trace():
    with on_screen([*NBCPU, "run", "--", *python(TALKER)]) as (process, screen):
        screen.wait_for("name?")
        screen.wait_for(TITLE)
        screen.type("Ada\n")
        screen.wait_for("after 29")
        screen.until(lambda: TITLE in screen.display[14])
        screen.type("\n")
        screen.wait_for("wall time")
        assert process.wait(60) == 7
    expected = [*(f"before {n}" for n in range(30)), "name? Ada", *(f"after {n} Ada" for n in range(30))]
    assert screen.text.split("\n")[:61] == expected
    assert screen.is_restored


def test_attach_follows_a_resize_and_even_sigkill_restores_the_terminal():
    with started(python("input()")) as target, on_screen([*NBCPU, "attach", target.pid]) as (process, screen):
        screen.until(lambda: TITLE in screen.display[8])
        screen.set_size(40, 120)
        screen.until(lambda: TITLE in screen.display[24])
        assert screen.text.count(TITLE) == 1
        process.kill()
        screen.until(lambda: screen.is_restored)


def test_it_gives_way_to_a_program_that_reads_single_keys():
    code = "import sys, tty\ninput()\ntty.setcbreak(0)\nprint('keys')\nsys.stdin.read(1)"
    with on_screen([*NBCPU, "run", "--", *python(code)]) as (process, screen):
        screen.wait_for(TITLE)
        screen.type("\n")
        screen.until(lambda: "keys" in screen.text and screen.is_restored)
        screen.type("q")
        screen.wait_for("wall time")
        assert process.wait(60) == 0


def test_ctrl_z_gives_the_shell_a_whole_terminal_and_fg_brings_the_view_back():
    with on_screen(["bash", "--norc", "--noprofile", "-i"]) as (shell, screen):
        try:
            screen.type(f"unset HISTFILE; {shlex.join([*NBCPU, 'run', 'sleep', '600'])}\n")
            screen.wait_for(TITLE)
            screen.type("\x1a")
            screen.wait_for("Stopped")
            assert screen.is_restored
            screen.type("fg\n")
            screen.wait_for(TITLE)
            screen.type("\x03")
            screen.wait_for("was interrupted")
            assert screen.is_restored
        finally:
            for process in psutil.Process(shell.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGKILL)
            shell.kill()
