"""Record every host of a cluster, and join their profiles. Runs in the kernel.

Each host has one sampler. On the kernel's host that is the kernel's own; elsewhere one peer, the keeper, holds it.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from nbcpu.clusters.agent import Hello, host_key, warm_sampler
from nbcpu.clusters.engine import Counters, Engine, Peer, Survey
from nbcpu.clusters.host import finish, so_far
from nbcpu.clusters.link import SILENT, Link, PeerError, gather, sentences, settle
from nbcpu.diagnosis.cluster import diagnose_cluster
from nbcpu.model.merge import merge
from nbcpu.model.profile import Profile
from nbcpu.recording.client.recorder import Recorder

_POLL_S = 1.0  # for workers that join or leave
_PINGS = 4  # to compare clocks; the quickest counts
_SAMPLER_START_S = 1.0
_FINISH_S = 20.0  # for a host that has just answered, to build, diagnose and fold a long recording
_LIVE_SHARE = 0.02  # of one of the kernel's CPUs
_LEFT = "it died, restarted or left during the cell, so its tasks and pools are unknown."


@dataclass
class _Host:
    name: str
    is_local: bool
    members: dict[Peer, Hello] = field(default_factory=dict)
    owner: Peer | None = None  # the keeper is this peer, or its nanny
    sampler: int | None = None
    is_recording: bool = False
    surveys: dict[Peer, Survey] = field(default_factory=dict)
    latest: Profile | None = None  # for the live view, and in case the host is lost
    peeking: asyncio.Task[None] | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def keeper(self) -> str:
        return self.owner.keeper or self.owner.address if self.owner else ""

    @property
    def roots(self) -> tuple[int, ...]:
        return tuple(pid for hello in self.members.values() for pid in hello.roots)


class ClusterRecorder:
    """Wraps the kernel's recorder. No failure in the cluster raises: it gives a notice, and a partial profile."""

    def __init__(self, engine: Engine, recorder: Recorder, interval_s: float) -> None:
        self._engine, self._recorder, self._interval_s = engine, recorder, interval_s
        self._hosts: dict[str, _Host] = {}
        self._joining: dict[Peer, asyncio.Task[None]] = {}
        self._present: set[Peer] = set()
        self._remarks: list[tuple[str, str]] = []
        self._started: float | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._counters = Counters()
        self._is_watched = False

    def start(self) -> None:
        self._link = Link(self._engine)
        try:
            self._local = self._hosts[host_key()] = _Host("", is_local=True, sampler=warm_sampler())
            self._link.run(self._begin())
            self._recorder.start()
            self._started = time.monotonic()
        except BaseException:
            self._link.close(wait=False)
            raise

    def peek(self) -> tuple[Profile | str, float]:
        """For the live view: the run so far, and how long to wait before the next call."""
        began_s, self._is_watched = time.thread_time(), True
        others = [host.latest for host in list(self._hosts.values()) if host.latest]
        surveys = list(self._local.surveys.values()) if self._hosts else []
        if not (own := so_far(self._recorder, self._engine.name, surveys, len(self._hosts))):
            return "", 1.0
        return joined(own[0], others, None, []), max(own[1], (time.thread_time() - began_s) / _LIVE_SHARE)

    def stop(self, outcome: str, notices: tuple[str, ...]) -> Profile:
        """The profile comes diagnosed."""
        all_answered = False
        try:
            ending = self._link.submit(self._end())
            own = self._recorder.stop(outcome, notices)
            others = ending.result()
            all_answered = not any(SILENT in remark for _, remark in self._remarks)
        finally:
            self._link.close(wait=all_answered)
        return self._joined(
            finish(own, self._engine.name, list(self._local.surveys.values()), len(self._hosts)), others
        )

    async def _begin(self) -> None:
        with self._noting("the scheduler", "no worker was recorded"):
            await self._link.from_scheduler(self._engine.open)
            await self._roll_call()
            await settle(self._joining.values(), self._engine.start_s + _SAMPLER_START_S)
            self._started = time.monotonic()
            await settle([asyncio.ensure_future(self._record(host)) for host in self._hosts.values()])
            self._watcher = asyncio.ensure_future(self._watch())
            self._counters = await self._link.from_scheduler(self._engine.counters)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            with contextlib.suppress(PeerError):
                await self._roll_call()
                for host in self._hosts.values():
                    if host.owner and host.owner not in self._present and not host.lock.locked():
                        await self._replace_lost_keeper(host)

    async def _roll_call(self) -> None:
        peers = await self._link.peers()
        for peer in self._present.difference(peers):
            self._joining[peer].cancel()
            self._remarks.append((peer.name, _LEFT))
        self._present = set(peers)
        self._joining |= {peer: asyncio.ensure_future(self._join(peer)) for peer in peers if peer not in self._joining}

    async def _join(self, peer: Peer) -> None:
        with self._noting(peer.name, "nothing was recorded") if peer.has_workers else contextlib.suppress(PeerError):
            hello: Hello = await self._link.call(peer.address, "hello")
            host = self._hosts.setdefault(hello.host_key, _Host(hello.host, is_local=False))
            async with host.lock:
                if not (host.is_local or host.owner):
                    host.sampler = await self._link.call(peer.keeper or peer.address, "prepare")
                    host.owner = peer
            await self._admit(peer, host)
            host.members[peer] = hello
            if (started := self._started) is not None:
                await self._record(host)
                if peer.has_workers:
                    late_s = time.monotonic() - started
                    self._remarks.append((peer.name, f"it joined or answered late, and counts from {late_s:.0f} s on."))

    async def _admit(self, peer: Peer, host: _Host) -> None:
        host.surveys[peer], are_closed = await self._link.call(peer.address, "admit", host.sampler)
        if are_closed:
            await self._link.call_all(self._engine.ways_in(peer, host.surveys[peer].idle), "admit", host.sampler)

    async def _record(self, host: _Host) -> None:
        """Start the host's recording, or add its new members to it."""
        with self._noting(host.name, "nothing was recorded"):
            async with host.lock:
                if host.is_local:
                    self._recorder.hidden = tuple(pid for hello in host.members.values() for pid in hello.hidden)
                    self._recorder.follow(host.roots)
                elif host.is_recording:
                    await self._link.call(host.keeper, "follow", host.roots)
                elif host.owner:
                    await self._link.call(host.keeper, "start", self._interval_s, host.roots)
                    host.is_recording = True
                    host.peeking = host.peeking or asyncio.ensure_future(self._keep_peeking(host))

    async def _keep_peeking(self, host: _Host) -> None:
        """With no live view, only as often as keeps half of the run."""
        wait_s, began = 1.0, time.monotonic()
        while True:
            await asyncio.sleep(wait_s if self._is_watched else max(wait_s, time.monotonic() - began))
            arguments = self._engine.name, list(host.surveys.values()), len(self._hosts)
            with contextlib.suppress(PeerError):
                if host.owner in self._present and (peeked := await self._link.call(host.keeper, "peek", *arguments)):
                    host.latest, wait_s = self._on_our_clock(peeked[0], host.keeper), peeked[1]

    async def _replace_lost_keeper(self, host: _Host) -> None:
        """A nanny outlives its worker's restart. Any other keeper takes the recording so far with it."""
        if host.owner and host.owner.keeper:
            if heir := next((peer for peer in self._present if peer.keeper == host.keeper), None):
                host.owner = heir
            if heir or (await self._link.call_all([host.keeper], "ping"))[0]:
                return
        if survivors := self._present.intersection(host.members):
            self._remarks.append((host.name, "the process that held its recording ended, so the time before is lost."))
        host.owner, host.is_recording, host.members = None, False, {}
        self._joining |= {peer: asyncio.ensure_future(self._join(peer)) for peer in survivors}

    async def _end(self) -> list[Profile]:
        """The profiles of the other hosts."""
        if self._watcher is None:
            return []
        self._watcher.cancel()
        remote = {key: host for key, host in self._hosts.items() if host.peeking}
        for task in filter(None, (host.peeking for host in remote.values())):
            task.cancel()
        recording = {key: host for key, host in remote.items() if host.is_recording}
        stopping = asyncio.ensure_future(gather({key: self._stop(host) for key, host in recording.items()}))
        await self._last_roll_call()
        unsurveyed, (stops, lost) = await self._survey(), await stopping
        profiles, failed = await gather(
            {key: self._result(remote[key], stop) for key, stop in stops.items()}, _FINISH_S
        )
        for key, host in remote.items():
            if key not in profiles:
                until = f"ends at {host.latest.summary.wall_s:.0f} s" if host.latest else "is missing"
                why = (lost | failed).get(key, "the host left")
                self._remarks.append((host.name, f"the recording {until}, because {why}."))
                unsurveyed = {peer: why for peer, why in unsurveyed.items() if peer not in host.members}
                profiles |= {key: host.latest} if host.latest else {}
        self._remarks += [
            (peer.name, f"its tasks and pools are unknown, because {why}.") for peer, why in unsurveyed.items()
        ]
        return sorted(profiles.values(), key=lambda profile: profile.machine.host)

    async def _last_roll_call(self) -> None:
        before, self._counters, known = self._counters, Counters(), set(self._joining)
        with self._noting("the scheduler", "the list of workers may be out of date"):
            after = await self._link.from_scheduler(self._engine.counters)
            if after.cpu_s is not None and before.cpu_s is not None:
                self._counters = Counters(after.cpu_s - before.cpu_s)
            await self._roll_call()
        for peer, joining in self._joining.items():
            if joining.cancel() and peer in self._present and peer.has_workers:
                why = SILENT if peer in known else "it joined as the cell ended"
                self._remarks.append((peer.name, f"nothing was recorded, because {why}."))

    async def _survey(self) -> dict[Peer, str]:
        """Returns why some peers gave none."""
        hosts = {peer: host for host in self._hosts.values() for peer in host.members if peer in self._present}
        surveys, failures = await gather({peer: self._link.call(peer.address, "survey") for peer in hosts})
        for peer, survey in surveys.items():
            hosts[peer].surveys[peer] = survey
        return failures

    async def _stop(self, host: _Host) -> asyncio.Future[None]:
        """Stopping can take long, so it is the comparison of clocks beside it that shows whether the host is there."""
        stop = asyncio.ensure_future(self._link.call(host.keeper, "stop"))
        stop.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio would print it
        for _ in range(_PINGS):
            await self._link.call(host.keeper, "ping")
        return stop

    async def _result(self, host: _Host, stop: asyncio.Future[None]) -> Profile:
        await stop
        arguments = self._engine.name, list(host.surveys.values()), len(self._hosts)
        return self._on_our_clock(await self._link.call(host.keeper, "result", *arguments), host.keeper)

    def _on_our_clock(self, profile: Profile, keeper: str) -> Profile:
        clock = self._link.clocks[keeper]
        cluster = profile.cluster and replace(profile.cluster, clock_error_s=clock.error_s)
        return replace(profile, started_at=profile.started_at - clock.ahead_s, cluster=cluster)

    def _joined(self, own: Profile, others: list[Profile]) -> Profile:
        remarks = sentences(self._remarks)
        if self._watcher and not any(peer.has_workers for peer in self._joining):
            remarks.append("The cluster had no workers.")
        return joined(own, others, self._counters.cpu_s, remarks)

    @contextlib.contextmanager
    def _noting(self, name: str, consequence: str) -> Iterator[Any]:
        try:
            yield
        except PeerError as error:
            self._remarks.append((name, f"{consequence}, because {error}."))


def joined(own: Profile, others: list[Profile], scheduler_cpu_s: float | None, remarks: list[str]) -> Profile:
    """One profile, with the cluster's findings. `own` is the kernel's host's, and `remarks` say what is missing."""
    profile = merge([own, *others])
    scheduler_cpu_s = scheduler_cpu_s or (own.cluster.scheduler_cpu_s if own.cluster else None)
    cluster = profile.cluster and replace(profile.cluster, scheduler_cpu_s=scheduler_cpu_s, is_partial=bool(remarks))
    profile = replace(profile, cluster=cluster, notices=(*remarks, *profile.notices))
    if others:  # the lines' CPU time would be that of the kernel's host alone
        lines = tuple(replace(line, cpu_s=None, spin_s=None, pool_work_s=None) for line in own.lines)
        summary = replace(profile.summary, wall_s=own.summary.wall_s)
        profile = replace(profile, summary=summary, lines=lines, marks=own.marks)
    return diagnose_cluster(profile)
