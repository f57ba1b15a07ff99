"""Start the real command, as a shell would; or call it in this process, where it starts nothing."""

import contextlib
import io
import os
import re
import subprocess
import sys

from nbcpu.cli import main

NBCPU = [sys.executable, "-m", "nbcpu"]
BURN = "import time\nwhile time.process_time() < {}: pass"
_THREAD_VARIABLES = re.compile(r"^(OMP|GOMP|KMP|MKL|OPENBLAS)_|^NO_COLOR$")


def python(code):
    return [sys.executable, "-c", code]


@contextlib.contextmanager
def started(argv, env=None, **options):
    """A process in a session of its own, so that it has no terminal whether or not the tests have one."""
    env = {name: value for name, value in os.environ.items() if not _THREAD_VARIABLES.search(name)} | (env or {})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options = {"start_new_session": True, "encoding": "utf-8", **pipes, **options}
    with subprocess.Popen(list(map(str, argv)), env=env, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def finished(process, text=None):
    out, err = process.communicate(text, timeout=150)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def nbcpu(*arguments, text=None, **options):
    with started([*NBCPU, *arguments], **options) as process:
        return finished(process, text)


def called(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as error:  # after --help
            status = error.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def assert_refused(ran, reason):
    assert ran.returncode != 0
    assert ran.stdout == ""
    assert re.fullmatch(f"nbcpu: .*{reason}.*\n", ran.stderr), ran.stderr
