"""Make Python on Linux lack what macOS or Windows lacks, in every process that inherits the environment.

psutil and threadpoolctl stand for their builds there, so they keep /proc. What only those systems have, such as
Windows's handles, is not imitated.
"""

import os

_BOTH = """
import os, signal, subprocess, sys, sysconfig, traceback
import psutil

sysconfig.get_config_vars()
sys.platform = "elsewhere"
for name in ("sched_getaffinity", "sched_setaffinity"):
    delattr(os, name)
os.process_cpu_count = os.cpu_count  # as Python 3.13 has it where there is no affinity
for name in ("sigtimedwait", "sigwaitinfo"):
    delattr(signal, name)

def refuse(path):
    if not str(path).startswith(("/proc", "/sys")):
        return
    here = sys._getframe()
    callers = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(here))
    if not {"psutil", "threadpoolctl"}.intersection(callers):
        raise PermissionError(13, "Permission denied", path)  # not "missing", which stat would contradict

sys.addaudithook(lambda event, arguments: event in ("open", "os.listdir", "os.scandir") and refuse(arguments[0]))
readlink = os.readlink
os.readlink = lambda path, **options: refuse(path) or readlink(path, **options)
"""
_ONLY = {
    "macos": """
import fcntl
del psutil.Process.cpu_affinity, psutil.Process.memory_maps
control, threads = fcntl.fcntl, psutil.Process.threads
fcntl.F_GETPATH = object()
fcntl.fcntl = lambda descriptor, command, argument=0: (
    os.fsencode(readlink(f"/proc/self/fd/{descriptor}")).ljust(len(argument), b"\\0")
    if command is fcntl.F_GETPATH
    else control(descriptor, command, argument)
)

def own_threads(self):
    if self.pid != os.getpid():
        raise psutil.AccessDenied(self.pid)
    in_order = sorted(threads(self))  # of their creation
    return [thread._replace(id=position) for position, thread in enumerate(in_order, 1)]

psutil.Process.threads = own_threads
""",
    "windows": """
sys.modules.update(fcntl=None, resource=None, termios=None)
for name in ("fork", "execv", "register_at_fork", "getpgid", "setpgid", "ctermid", "pread", "RTLD_NOLOAD"):
    delattr(os, name)
for name in ("SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2", "pthread_sigmask"):
    delattr(signal, name)
""",
}


def like(system, tmp_path_factory):
    """The variables to add for "macos" or "windows"."""
    folder = tmp_path_factory.mktemp(system)
    (folder / "sitecustomize.py").write_text(_BOTH + _ONLY[system])
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "NBCPU_SOURCES": "psutil"}
