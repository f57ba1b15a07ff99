"""Calls to a cluster's processes, none of which can keep the caller waiting for long. Runs in the kernel.

They are made on an event loop in a thread of its own, so that they go on while the cell runs.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from nbcpu.clusters.engine import Engine, Peer
from nbcpu.diagnosis.words import listed
from nbcpu.model.errors import NbcpuError

K = TypeVar("K")
T = TypeVar("T")

PATIENCE_S = 2.0  # once no peer has answered for this long, the rest are not waited for
SILENT = "there was no answer in time"
_SCHEDULER_PATIENCES = 3


class PeerError(NbcpuError):
    """Its text completes "..., because"."""


class ClockOffset(NamedTuple):
    error_s: float
    ahead_s: float


class Link:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.clocks: dict[str, ClockOffset] = {}  # by address, from the quickest call so far
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="nbcpu-cluster", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.submit(work).result()

    def close(self, wait: bool = True) -> None:
        """The cluster cleans up whether or not that is waited for."""
        if self._loop.is_closed():
            return
        try:
            self.run(self._cancel_all())
            with contextlib.suppress(Exception):
                self.engine.close().result(PATIENCE_S if wait else 0.0)
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def from_scheduler(self, ask: Callable[[], concurrent.futures.Future[T]]) -> T:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(ask()), _SCHEDULER_PATIENCES * PATIENCE_S)
        except Exception as error:
            reason = str(error) or (SILENT if isinstance(error, asyncio.TimeoutError) else type(error).__name__)
            raise PeerError(f"the {self.engine.name} cluster could not be reached: {reason}") from None

    async def peers(self) -> list[Peer]:
        return list(await self.from_scheduler(self.engine.peers))

    async def call(self, address: str, operation: str, *arguments: object) -> Any:
        """Run a method of `Agent` there. It may never return. Raises PeerError."""
        sent = time.time()
        try:
            reply = self.engine.call(address, operation, pickle.dumps(arguments))
            failure, result, began, ended = await asyncio.wrap_future(reply)
        except Exception as error:
            raise PeerError(f"the connection was lost ({type(error).__name__})") from None
        # As NTP does it: the way there and the way back each took between none and all of the time in transit.
        back = time.time()
        offset = ClockOffset(max(back - sent - (ended - began), 0.0) / 2, (began - sent + ended - back) / 2)
        self.clocks[address] = min(offset, self.clocks.get(address, offset))
        if failure:
            raise PeerError(failure)
        return pickle.loads(result)

    async def call_all(
        self, addresses: Iterable[str], operation: str, *arguments: object, longer_s: float = 0.0
    ) -> tuple[dict[str, Any], dict[str, str]]:
        return await gather({address: self.call(address, operation, *arguments) for address in addresses}, longer_s)

    async def _cancel_all(self) -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)


async def settle(tasks: Collection[asyncio.Future[Any]], longer_s: float = 0.0) -> None:
    """Wait for as long as they keep ending, so a large cluster gets the time that it needs and a dead host does not."""
    pending, earliest = {task for task in tasks if not task.done()}, time.monotonic() + longer_s
    while pending:
        timeout_s = PATIENCE_S + max(earliest - time.monotonic(), 0.0)
        done, pending = await asyncio.wait(pending, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            return


async def gather(calls: Mapping[K, Coroutine[Any, Any, T]], longer_s: float = 0.0) -> tuple[dict[K, T], dict[K, str]]:
    """The answers, and why the others gave none."""
    tasks = {key: asyncio.ensure_future(call) for key, call in calls.items()}
    await settle(tasks.values(), longer_s)
    failures = {key: SILENT if task.cancel() else str(task.exception() or "") for key, task in tasks.items()}
    answers = {key: task.result() for key, task in tasks.items() if not failures[key]}
    return answers, {key: failure for key, failure in failures.items() if failure}


def sentences(remarks: Iterable[tuple[str, str]]) -> list[str]:
    """Each remark is a name and what to say of it. Those that say the same share a sentence."""
    names = defaultdict(list)
    for name, remark in dict.fromkeys(remarks):
        names[remark].append(name)
    return [f"On {listed(group)}: {remark}" for remark, group in names.items()]
