"""Ray. `RayEngine` runs in the kernel, and the rest in the cluster.

Each node gets one actor, which reserves no CPU and dies with the kernel, its owner. It sees the node's workers from
outside. Only a task runs inside a worker, so idle ones are reached by brief tasks, and actors and busy ones not at all.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nbcpu.clusters import agent
from nbcpu.clusters.engine import Counters, Engine, Peer, Reply, Site, Survey, remote_entry
from nbcpu.model.cluster import Task, Worker
from nbcpu.model.threads import Pool
from nbcpu.runtimes.environment import change_environment
from nbcpu.runtimes.foreign import foreign_pools
from nbcpu.runtimes.snapshot import take_snapshot
from nbcpu.system import current_system

T = TypeVar("T")

_TITLE, _IDLE, _OURS = "ray::", "IDLE", "nbcpu"  # Ray names a worker's process after the task that it runs
_VISIT_S = 0.1  # a visit keeps its worker this long, so that the next one goes to another
_SHORTEST_GAP_S, _CPU_SHARE = 0.02, 0.004  # between two reads of the titles, and what those may take of a core
_LIST_EVERY_S = 0.5
_MANAGED = "RAY_NUM_THREADS_ENV_VARS"  # the variables that Ray sets before each task, and removes after it


class RayEngine(Engine):
    name, start_s, restores_at_close = "Ray", 8.0, False

    def __init__(self) -> None:
        super().__init__()
        self._actors: dict[str, Any] = {}
        self._cpus: dict[str, int] = {}
        self._actor, self._visit = _remotes(self.session)

    @property
    def identity(self) -> str:
        context = ray.get_runtime_context()
        return f"{context.gcs_address} {context.get_job_id()}"

    def open(self) -> Future[Any]:
        return _in_thread(lambda: None)

    def close(self) -> Future[Any]:
        def end() -> None:
            while self._actors and ray.is_initialized():
                ray.kill(self._actors.popitem()[1])  # its sampler leaves with it

        return _in_thread(end)

    def peers(self) -> Future[Sequence[Peer]]:
        def read() -> Sequence[Peer]:
            _check_connected()
            nodes = [node for node in ray.nodes() if node["Alive"]]
            self._cpus |= {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in nodes}
            return [Peer(node["NodeID"], node["NodeManagerHostname"]) for node in nodes]

        return _in_thread(read)

    def counters(self) -> Future[Counters]:
        return _in_thread(Counters)

    def ways_in(self, peer: Peer, idle: int) -> list[str]:
        return [f"{peer.address}/{index}" for index in range(min(max(idle, 1), 2 * self._cpus[peer.address]))]

    def call(self, address: str, operation: str, arguments: bytes) -> Future[Reply]:
        _check_connected()
        node, is_visit, _ = address.partition("/")
        options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
        if is_visit:
            reference = self._visit.options(max_retries=0, name=_OURS, **options).remote(operation, arguments)
        else:
            if node not in self._actors:
                # With an environment of its own it gets a new process, and takes none of the user's warm workers.
                own = {"env_vars": {"NBCPU_SESSION": self.session}}
                self._actors[node] = self._actor.options(max_concurrency=4, runtime_env=own, **options).remote()
            reference = self._actors[node].call.remote(operation, arguments)
        reply: Future[Reply] = reference.future()
        reply.set_running_or_notify_cancel()  # or Ray would complain of a result for a future that we gave up
        return reply


def _check_connected() -> None:
    """Any call would otherwise start a new local cluster."""
    if not ray.is_initialized():
        raise ConnectionError("Ray has been shut down")


def _in_thread(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="nbcpu-ray", daemon=True).start()
    return future


def _remotes(session: str) -> tuple[Any, Any]:
    """Local, so that they are pickled by value."""
    enter, module, visit_s = remote_entry(session), __name__, _VISIT_S

    class nbcpu:  # its name is its title
        def call(self, operation: str, arguments: bytes) -> Any:
            return enter(operation, arguments, module, self)

    def visit(operation: str, arguments: bytes) -> Any:
        reply = enter(operation, arguments, module, None)
        time.sleep(visit_s)
        return reply

    return ray.remote(nbcpu), ray.remote(visit)


def site_of(session: str, server: object) -> Site:
    return _WorkerSite(session) if server is None else _NodeSite()


def _raylet() -> psutil.Process:
    parents = psutil.Process().parents()
    return next((parent for parent in parents if parent.name().startswith("raylet")), parents[0])


def _title(process: psutil.Process) -> str | None:
    """What a worker runs now. None for another kind of process, and for one that is still starting."""
    title = " ".join(process.cmdline()).strip()
    return title.removeprefix(_TITLE).removesuffix("()") if title.startswith(_TITLE) else None


def _worker(pid: int) -> Worker:
    return Worker(platform.node() or "localhost", pid, f"worker {pid}")


class _NodeSite(Site):
    is_ours = True

    def __init__(self) -> None:
        self._raylet = _raylet()
        self._spent: dict[tuple[int, str], list[float]] = defaultdict(lambda: [0.0, 0.0])  # wall and CPU time
        self._last_cpu_s: dict[psutil.Process, float] = {}
        self._counting: threading.Thread | None = None

    def roots(self) -> tuple[int, ...]:
        return (self._raylet.pid,)

    def start_counting(self) -> None:
        if self._counting is None:
            self._counting = threading.Thread(target=self._count, name="nbcpu-titles", daemon=True)
            self._counting.start()

    def survey(self, with_pools: bool) -> Survey:
        host, titles, spent = _worker(0).host, self._titles(), dict(self._spent)
        tasks = (Task(host, pid, name, None, *times) for (pid, name), times in spent.items() if name != _IDLE)
        pids = sorted({process.pid for process in titles} | {pid for pid, _ in spent})
        pools = tuple(pool for process in titles for pool in _pools_of(host, process.pid)) if with_pools else ()
        idle = sum(title in (_IDLE, _OURS) for title in titles.values())
        return Survey(tuple(map(_worker, pids)), tuple(tasks), None, pools, idle)

    def usage(self) -> tuple[float, int | None]:
        for process in self._titles():  # one that has ended keeps its last figure
            with contextlib.suppress(psutil.Error):
                self._last_cpu_s[process] = sum(process.cpu_times()[:2])
        return sum(self._last_cpu_s.values()), None

    def _titles(self) -> dict[psutil.Process, str]:
        """Of the user's workers."""
        titles = {}
        for process in self._raylet.children():
            with contextlib.suppress(psutil.Error):
                if (title := _title(process)) and not title.startswith((f"{_IDLE}_", "_remotes.", f"{_OURS}.")):
                    titles[process] = title
        return {process: title for process, title in titles.items() if process.pid != os.getpid() and title != "nbcpu"}

    def _count(self) -> None:
        """Each title gets the time since the last read. The reads fall at random times, so that is fair."""
        last: dict[int, tuple[float, float]] = {}
        workers, listed_at = list[psutil.Process](), 0.0
        while True:
            began_s, now = time.thread_time(), time.monotonic()
            if now - listed_at > _LIST_EVERY_S:
                workers, listed_at = list(self._titles()), now
            for process in workers:
                with contextlib.suppress(psutil.Error):
                    title, cpu_s = _title(process), sum(process.cpu_times()[:2])
                    (then, before_s), last[process.pid] = last.get(process.pid, (now, cpu_s)), (now, cpu_s)
                    if title and title != _OURS:
                        self._spent[process.pid, title][0] += now - then
                        self._spent[process.pid, title][1] += cpu_s - before_s
            time.sleep(max((time.thread_time() - began_s) / _CPU_SHARE, _SHORTEST_GAP_S) * random.uniform(0.5, 1.5))


def _pools_of(host: str, pid: int) -> list[Pool]:
    """The title has overwritten the process's starting environment, so only its threads tell a pool's size."""
    system = current_system()
    threads = Counter(thread.library for thread in system.threads(pid, libraries=True) if thread.library)
    return foreign_pools(host, pid, system.mapped_libraries(pid), None, threads)


class _WorkerSite(Site):
    """Calls arrive on the thread that runs tasks."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._variables: dict[str, str | None] | None = None  # to put back, while a size is held
        self._closed = threading.Event()
        self._later: Any = None

    def survey(self, with_pools: bool) -> Survey:
        return Survey((_worker(os.getpid()),), report=take_snapshot() if with_pools else None)

    def sizing(self, threads: int | None, resize: Callable[[], None]) -> None:
        """Ray would set OMP_NUM_THREADS and torch's size anew before each task, so it is told not to meanwhile.

        It still removes the variable after this task, if it has set it. The next visit sees that, and sets it again.
        """
        if self._variables is None:
            self._variables = change_environment({_MANAGED: ""})
            threading.Thread(target=self._outlive_actor, name="nbcpu-restore", daemon=True).start()
        elif "OMP_NUM_THREADS" not in os.environ:
            self._variables["OMP_NUM_THREADS"] = None
        resize()
        if threads:
            os.environ["OMP_NUM_THREADS"] = str(threads)
        else:
            change_environment(self._variables)
            self._variables = None

    def in_task_threads(self, job: Callable[[], None]) -> bool:
        if threading.current_thread() is threading.main_thread():
            job()
            return True

        def run(_: object) -> int:
            with contextlib.suppress(Exception):
                job()
            return 0

        self._later = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(run)
        _kept.append(self._later)
        ctypes.pythonapi.Py_AddPendingCall(self._later, None)
        return False

    def _outlive_actor(self) -> None:
        """A worker that is busy, or has become an actor, takes no visit. It restores itself when the session ends."""
        actors = []
        for process in _raylet().children():
            with contextlib.suppress(psutil.Error):
                actors += [process] * (_title(process) or "").startswith(_OURS)
        while self._variables is not None and any(process.is_running() for process in actors):
            time.sleep(_LIST_EVERY_S)
        if self._variables is not None:
            agent.close(self._session)


_kept: list[object] = []  # Python holds only the address of a pending call
