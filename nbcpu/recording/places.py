"""What is at each sampled address of one process: whose code it is, and whether it waits."""

from __future__ import annotations

import functools
from typing import NamedTuple

from nbcpu.recording import spin
from nbcpu.runtimes.owners import library_name, owner_of
from nbcpu.system.linux.memory import AddressSpace, Mapping
from nbcpu.system.linux.syscalls import ARCHITECTURE


class Place(NamedTuple):
    library: str
    path: str
    waiting: bool = False
    neutral: bool = False  # a clock, or an OpenMP runtime's own code: waiting only in the company of waiting


COMPANY = 4  # samples on each side: in the wait loop of Intel's OpenMP, only two in five show a hint
_NOWHERE = Place("unknown", "")


class Places:
    def __init__(self, space: AddressSpace) -> None:
        self._space = space
        self._known: dict[int, Place] = {}
        self.may_refresh = True  # reading a process's mappings takes milliseconds, so once a window is enough

    def at(self, addresses: list[int], most_kept: int) -> list[Place]:
        known = self._known
        if len(known) > most_kept:
            known.clear()
        if new := set(addresses).difference(known):
            with self._space.kept_open():
                for address in new:
                    if mapping := self._mapping_at(address):
                        known[address] = self._judge(mapping, address)
        return [known.get(address, _NOWHERE) for address in addresses]

    def _mapping_at(self, address: int) -> Mapping | None:
        mapping = self._space.code_at(address)
        if mapping is None and self.may_refresh:
            self.may_refresh = False
            self._space.refresh()
            return self._space.code_at(address)
        return mapping

    def _judge(self, mapping: Mapping, address: int) -> Place:
        place = _working_in(mapping.path)
        if place.library == "python" or not mapping.path.startswith("/"):  # generated code is work
            return place
        first = max(address - spin.REACH, mapping.start)
        code = self._space.read_code(mapping, first, min(address + spin.REACH, mapping.end) - first)
        if spin.is_waiting(code, address - first, ARCHITECTURE):
            return place._replace(waiting=True)
        return place._replace(neutral=True) if spin.reads_clock(code, address - first, ARCHITECTURE) else place


@functools.lru_cache(maxsize=1024)
def _working_in(path: str) -> Place:
    library = library_name(path)
    if library.startswith(("python", "libpython")):
        return Place("python", path)
    return Place(library, path, neutral=library == "[vdso]" or owner_of("", path) == "openmp")


def waiting_among(places: list[Place], before: list[Place]) -> list[bool]:
    """For one thread's samples in order, whether each waited. `before` are its last ones of the previous window."""
    waiting = [place.waiting for place in before + places]
    return [
        place.waiting or (place.neutral and any(waiting[max(index - COMPANY, 0) : index + COMPANY + 1]))
        for index, place in enumerate(places, len(before))
    ]
