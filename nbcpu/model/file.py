"""The .nbcpu file: a line that names the format, then the profile as gzipped JSON. See docs/file-format.md."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from typing import IO, Any

from nbcpu.model.codec import from_plain, to_plain
from nbcpu.model.errors import NbcpuError
from nbcpu.model.profile import Profile
from nbcpu.model.timeline import Series, Timeline

FORMAT = 1
UNPACK_LIMIT = 128 * 2**20  # an hour of 512 threads on 128 cores unpacks to about 15 MiB

_SIGNATURE = b"nbcpu profile, format "
_DEEPEST = 32
_LARGEST_NUMBER = 1e18
_LARGEST_BIN = 1e12
_MOST_BINS = 2**14
_MOST_CELLS = 2**25  # bins times tracks: a small file must not ask for a huge plot
_MOST_CORE_TRACKS = 2**14
_MOST_PARTS = 256


def pack(profile: Profile) -> bytes:
    text = json.dumps(to_plain(profile), separators=(",", ":")).encode("ascii")
    if len(text) > UNPACK_LIMIT:
        raise NbcpuError(f"the profile is larger than the {UNPACK_LIMIT >> 20} MiB that a .nbcpu file may unpack to")
    return b"%s%d\n" % (_SIGNATURE, FORMAT) + gzip.compress(text, compresslevel=6, mtime=0)


def unpack(file: IO[bytes], name: str) -> Profile:
    """The profile in a file, fit for every view. `name` is what an error calls the file."""
    _read_header(file, name)
    try:
        plain = json.loads(_inflated(file, name))
        _check_plain(plain, _DEEPEST)
        profile = from_plain(Profile, plain)
        _check_profile(profile)
    except zlib.error:
        raise NbcpuError(f"{name} is damaged: its data does not unpack") from None
    except RecursionError:
        raise NbcpuError(f"{name} is damaged: its data is nested too deeply") from None
    except ValueError as error:
        raise NbcpuError(f"{name} is damaged: {error}") from None
    return profile


def _read_header(file: IO[bytes], name: str) -> None:
    line = file.readline(len(_SIGNATURE) + 12)
    if not line:
        raise NbcpuError(f"{name} is empty")
    match = re.fullmatch(re.escape(_SIGNATURE) + rb"([1-9][0-9]*)(\r?\n)?", line)
    if _SIGNATURE.startswith(line) or (match and not match[2]):
        raise NbcpuError(f"{name} is truncated: copy or save it again")
    if not match:
        raise NbcpuError(f"{name} is not an nbcpu profile: only .nbcpu files can be opened")
    if match[2] != b"\n":
        raise NbcpuError(f"{name} is damaged: its line endings were converted; copy it as a binary file")
    if int(match[1]) > FORMAT:
        raise NbcpuError(f"{name} has format {int(match[1])}, newer than this nbcpu's {FORMAT}: upgrade nbcpu")


def _inflated(file: IO[bytes], name: str) -> bytearray:
    inflater, text = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS), bytearray()  # gzip, with its checksum
    while not inflater.eof:
        if not (chunk := file.read(2**16)):
            raise NbcpuError(f"{name} is truncated: copy or save it again")
        text += inflater.decompress(chunk, UNPACK_LIMIT + 1 - len(text))
        if len(text) > UNPACK_LIMIT:
            raise NbcpuError(f"{name} unpacks to more than the limit of {UNPACK_LIMIT >> 20} MiB")
    _require(not (inflater.unused_data + file.read(2**16)).strip(), "more data follows the profile")
    return text


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _check_plain(value: Any, depth: int) -> None:
    """Also covers what the records leave untyped, such as evidence."""
    if isinstance(value, dict | list):
        _require(depth, "its data is nested too deeply")
        for item in value.values() if isinstance(value, dict) else value:
            _check_plain(item, depth - 1)
    elif isinstance(value, int | float) and not abs(value) < _LARGEST_NUMBER:
        raise ValueError("a number is out of range")


def _check_profile(profile: Profile) -> None:
    _require(len(profile.parts) <= _MOST_PARTS, f"it has more than {_MOST_PARTS} hosts")
    _require(not any(part.parts for part in profile.parts), "a host has hosts of its own")
    cells = core_tracks = 0
    for host in (profile, *profile.parts):
        _require(host.summary.wall_s >= 0, "its wall time is negative")
        _require(host.machine.quota is None or host.machine.quota > 0, "its quota is not above 0")
        if timeline := host.timeline:
            cells += timeline.length * (len(timeline.cores) + len(timeline.threads) + len(timeline.gpus) + 32)
            core_tracks += len(timeline.cores) + 8 * len(timeline.gpus)
            _check_timeline(timeline, len(host.threads))
    _require(cells <= _MOST_CELLS and core_tracks <= _MOST_CORE_TRACKS, "its timeline is too large to draw")


def _check_timeline(timeline: Timeline, threads: int) -> None:
    _require(0 <= timeline.length <= _MOST_BINS, "its timeline's length is out of range")
    _require(1e-6 <= timeline.step_s <= 1e6, "its timeline's step is out of range")
    _require(all(0 <= track.thread < threads for track in timeline.threads), "its timeline names a missing thread")
    every: list[Series | None] = [timeline.work, timeline.spin, timeline.system, timeline.peak, timeline.line]
    every += [series for core in timeline.cores for series in (core.own, core.other)]
    every += [series for thread in timeline.threads for series in (thread.busy, thread.spin)]
    every += [gpu.busy for gpu in timeline.gpus]
    for series in filter(None, every):
        _require(series.start >= 0, "a series starts before its timeline")
        _require(max(map(abs, series.values), default=0) < _LARGEST_BIN, "a number is out of range")
