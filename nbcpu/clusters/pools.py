"""List the pools of a cluster's workers, set them, and put them back. Runs in the kernel."""

from __future__ import annotations

from dataclasses import replace

from nbcpu.clusters.agent import Resized
from nbcpu.clusters.engine import Engine, Peer, Survey
from nbcpu.clusters.link import Link, gather, sentences
from nbcpu.diagnosis.cluster import diagnose_workers
from nbcpu.diagnosis.words import count
from nbcpu.model.cluster import Cluster, Worker
from nbcpu.model.errors import NbcpuError
from nbcpu.model.threads import ThreadReport

_MOST_ROUNDS = 4  # on Ray a call lands on any idle worker, so it is repeated until a round finds no new one


class LivePools:
    """What it sets holds until `close`, or until this process dies. Raises NbcpuError if the cluster is gone."""

    def __init__(self, engine: Engine) -> None:
        self.link = Link(engine)
        self._reached: set[tuple[str, int]] = set()
        self._is_set = False
        try:
            self.link.run(self.link.from_scheduler(engine.open))
        except BaseException:
            self.link.close(wait=False)
            raise

    def set(self, threads: int | None) -> tuple[str, ...]:
        """Returns a sentence for each thing that could not be set. None puts back what the workers had."""
        self._is_set |= threads is not None
        return self.link.run(self._set(threads)) if self._is_set else ()

    def report(self) -> ThreadReport:
        return self.link.run(self._report())

    def close(self) -> None:
        try:
            if self._is_set and not self.link.engine.restores_at_close:
                self.set(None)
        finally:
            self.link.close()

    def describe(self, threads: int) -> str:
        workers = count(len(self._reached), "worker")
        return f"Set the pools of {workers} to {count(threads, 'thread')}. Workers that start later keep their own."

    async def _ways_in(self) -> tuple[dict[str, Peer], dict[Peer, Survey], list[tuple[str, str]]]:
        """The addresses inside the workers, each peer's survey, and remarks on the peers that gave none."""
        link = self.link
        peers = {peer.address: peer for peer in await link.peers() if peer.has_workers}
        answers, failures = await link.call_all(peers, "survey", False, longer_s=link.engine.start_s)
        surveys = {peers[address]: survey for address, survey in answers.items()}
        ways = {way: peer for peer, survey in surveys.items() for way in link.engine.ways_in(peer, survey.idle)}
        return (
            ways,
            surveys,
            [(peers[at].name, f"its pools were not reached, because {why}.") for at, why in failures.items()],
        )

    async def _set(self, threads: int | None) -> tuple[str, ...]:
        ways, _, remarks = await self._ways_in()
        answers: dict[str, Resized] = {}
        reached: set[tuple[str, int]] = set()
        for _ in range(1 if self.link.engine.restores_at_close else _MOST_ROUNDS):
            answers, failures = await self.link.call_all(ways, "resize", threads, longer_s=self.link.engine.start_s)
            if reached >= (now := {answer.process for answer in answers.values()}):
                break
            reached |= now
        self._reached = reached
        remarks += [(ways[way].name, f"its pools were not reached, because {why}.") for way, why in failures.items()]
        remarks += [(ways[way].name, remark) for way, answer in answers.items() for remark in answer.remarks]
        return tuple(sentences(remarks))

    async def _report(self) -> ThreadReport:
        link, (ways, _, remarks) = self.link, await self._ways_in()
        inside, failures = await link.call_all(ways, "survey", longer_s=link.engine.start_s)
        remarks += [(ways[way].name, f"its pools were not reached, because {why}.") for way, why in failures.items()]
        reports: dict[Worker, ThreadReport] = {
            survey.workers[0]: survey.report for survey in inside.values() if survey.report
        }
        if not reports:
            raise NbcpuError(" ".join(sentences(remarks)) or f"the {link.engine.name} cluster has no workers")
        nodes = {peer.address for peer in ways.values()} - ways.keys()
        outside, _ = await gather({address: link.call(address, "survey") for address in nodes})
        known = {(worker.host, worker.pid) for worker in reports}
        others = [
            pool for each in outside.values() for pool in each.foreign_pools if (pool.host, pool.pid) not in known
        ]
        unreached = {(pool.host, pool.pid) for pool in others}
        workers = [*reports, *(w for each in outside.values() for w in each.workers if (w.host, w.pid) in unreached)]
        notices = sentences(remarks) + ["Actors and busy workers are seen from outside, and cannot be set."] * bool(
            others
        )
        if link.engine.name == "Ray" and any(
            pool.library == "torch" for each in reports.values() for pool in each.pools
        ):
            notices.append("Unless a size is set, Ray gives torch as many threads as each task's num_cpus.")
        cluster = Cluster(link.engine.name, tuple(sorted(workers, key=lambda worker: (worker.host, worker.name))))
        processes = {(worker.host, worker.pid): report for worker, report in reports.items()}.values()
        return replace(
            reports[next(worker for worker in cluster.workers if worker in reports)],
            pools=(*(pool for report in processes for pool in report.pools), *others),
            threads=tuple(thread for report in processes for thread in report.threads),
            findings=tuple(diagnose_workers(cluster, list(reports.items()))),
            notices=tuple(notices),
            cluster=cluster,
        )
