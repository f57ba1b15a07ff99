"""What nbcpu needs of an engine: `Engine` in the kernel, and `Site` in each of the cluster's processes."""

from __future__ import annotations

import abc
import os
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbcpu.model.cluster import EngineName, Task, Worker
from nbcpu.model.errors import BadValueError
from nbcpu.model.threads import Pool, ThreadReport
from nbcpu.model.version import __version__

# Why the call failed or "", the pickled result, and the Unix times there at which it began and ended.
Reply = tuple[str, bytes, float, float]


class Peer(NamedTuple):
    """A process that takes calls: a Dask worker or scheduler, or nbcpu's actor on a Ray node."""

    address: str
    name: str
    has_workers: bool = True
    keeper: str | None = None  # the address of a process on its host that outlives it, to hold the sampler


class Counters(NamedTuple):
    """The scheduler's, since `Engine.open`."""

    cpu_s: float | None = None
    cached: int = 0  # results that were asked for while it held them already
    known: int = 0  # the tasks that it holds now


@dataclass(frozen=True)
class Survey:
    """What a peer knows of its workers."""

    workers: tuple[Worker, ...] = ()
    tasks: tuple[Task, ...] = ()
    report: ThreadReport | None = None  # of the one worker that it is
    foreign_pools: tuple[Pool, ...] = ()  # of those that it sees from outside
    idle: int = 0  # workers that only a task can reach


class Engine(abc.ABC):
    """One use of one cluster. No method but `open` waits for the cluster."""

    name: EngineName
    start_s = 0.0  # how long a healthy peer may need before its first answer
    restores_at_close = True  # a call reaches one known worker, and `close` reaches them all

    def __init__(self) -> None:
        self.session = f"nbcpu-{uuid.uuid4().hex[:12]}"

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """The same for each use of the same cluster."""

    @abc.abstractmethod
    def open(self) -> Future[Any]:
        """From now on the cluster itself undoes all that was done in it, should this process die."""

    @abc.abstractmethod
    def close(self) -> Future[Any]: ...

    @abc.abstractmethod
    def peers(self) -> Future[Sequence[Peer]]: ...

    @abc.abstractmethod
    def call(self, address: str, operation: str, arguments: bytes) -> Future[Reply]:
        """Run `remote_entry` there, beside the user's tasks."""

    @abc.abstractmethod
    def counters(self) -> Future[Counters]: ...

    def ways_in(self, peer: Peer, idle: int) -> list[str]:
        """The addresses at which calls run inside the peer's workers."""
        return [peer.address]


class Site:
    """A process of the cluster, as seen from inside. This one runs no tasks."""

    is_ours = False  # nbcpu started it, so it is no part of the workload

    def roots(self) -> tuple[int, ...]:
        """The processes to record, with their descendants."""
        return (os.getpid(),)

    def start_counting(self) -> None:
        return

    def survey(self, with_pools: bool) -> Survey:
        return Survey()

    def usage(self) -> tuple[float, int | None]:
        """Its workers' CPU time so far, and how many tasks they have run."""
        return time.process_time(), None

    def in_task_threads(self, job: Callable[[], None]) -> bool:
        """Run it on each thread that runs tasks. False if some are busy: they will run it once they are free."""
        job()
        return True

    def sizing(self, threads: int | None, resize: Callable[[], None]) -> None:
        """Call `resize`, with whatever the engine needs before and after it."""
        resize()

    def close(self) -> None:
        return


def engine_for(cluster: object) -> Engine:
    """Raises BadValueError unless it is a Dask client, or Ray. Neither is imported unless the user has done so."""
    if (isinstance(cluster, str) and cluster.strip().lower() == "ray") or cluster is sys.modules.get(
        "ray", BadValueError
    ):
        if not (sys.modules.get("ray") and sys.modules["ray"].is_initialized()):
            raise BadValueError("this process is not connected to Ray: call ray.init() first")
        from nbcpu.clusters.ray import RayEngine

        return RayEngine()
    if isinstance(cluster, getattr(sys.modules.get("distributed"), "Client", ())):
        from nbcpu.clusters.dask import DaskEngine

        return DaskEngine(cluster)
    way = ": connect one with cluster.get_client()" if hasattr(type(cluster), "get_client") else ""
    raise BadValueError(f"the cluster must be a Dask Client or the word ray, not a {type(cluster).__name__}{way}")


def remote_entry(session: str) -> Callable[[str, bytes, str, object], Reply]:
    """A local function is pickled by value, so this one also runs where nbcpu is missing, and can say so."""
    version = __version__

    def enter(operation: str, arguments: bytes, engine_module: str, server: object) -> Reply:
        import importlib
        import time

        began = time.time()
        try:
            found = getattr(importlib.import_module("nbcpu"), "__version__", None)
        except ImportError:
            found = None
        if found != version:
            why = f"nbcpu {found} is installed there, not {version}" if found else "nbcpu is not installed there"
            return why, b"", began, time.time()
        try:
            agent = importlib.import_module("nbcpu.clusters.agent")
            return "", agent.serve(session, operation, arguments, engine_module, server), began, time.time()
        except Exception as error:
            return f"nbcpu failed there: {type(error).__name__}: {error}", b"", began, time.time()

    return enter
