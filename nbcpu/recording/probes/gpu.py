"""GPU use, where nvidia-ml-py and a driver are there. Asking creates no CUDA context. Runs in the sampler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from nbcpu.recording.events import Event, GpuUsed, Limit, Limited, Target
from nbcpu.recording.probes.counters import TrackedProcess
from nbcpu.runtimes.traits import Device, is_gpu_driver, usable_gpus

_USERS_EVERY_S = 1.0  # listing a GPU's processes is the expensive call


@functools.cache
def _nvml() -> Any:
    with contextlib.suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


class GpuProbe:
    """A GPU is ours if it lists one of our processes. In a container it lists other ids, so the variables decide."""

    def __init__(self, target: Target, emit: Callable[[Event], None]) -> None:
        self._target, self._emit = target, emit
        self._handles: dict[Device, Any] = {}
        self._ours: set[Device] = set()
        self._usable: set[Device] = set()
        self._unread: set[Device] = set()
        self._users: set[int] = set()
        self._users_due = 0.0
        count = _ask("nvmlDeviceGetCount") if _nvml() else 0
        for number in range(count or 0):
            if (handle := _ask("nvmlDeviceGetHandleByIndex", number)) is not None:  # refused if it is another job's
                name, uuid = _ask("nvmlDeviceGetName", handle), _ask("nvmlDeviceGetUUID", handle)
                is_split, _ = _ask("nvmlDeviceGetMigMode", handle) or (False, False)
                self._handles[Device(number, name or "GPU", uuid or "", bool(is_split))] = handle
        if count and not self._handles:
            emit(Limited(Limit.GPU_UNREAD, "any GPU"))

    def read(self, start: float, end: float, processes: Mapping[int, TrackedProcess]) -> list[GpuUsed]:
        """The driver averages each share over up to a second."""
        if self._handles:
            self._find_usable(processes)
        if end >= self._users_due:
            self._users_due = end + _USERS_EVERY_S
            for device, handle in self._handles.items():
                if any(user.pid in processes for user in _ask("nvmlDeviceGetComputeRunningProcesses", handle) or ()):
                    self._ours.add(device)
        used = []
        for device, handle in self._handles.items():
            is_known = self._ours or (self._users and device not in self._usable)
            ours = device in self._ours if is_known else None
            if (rates := _ask("nvmlDeviceGetUtilizationRates", handle)) is not None:
                used.append(GpuUsed(start, end, device.number, device.name, rates.gpu / 100, ours))
            elif ours is not False and device not in self._unread:
                self._unread.add(device)
                self._emit(Limited(Limit.GPU_UNREAD, f"GPU {device.number}{' (split by MIG)' * device.is_split}"))
        return used

    def _find_usable(self, processes: Mapping[int, TrackedProcess]) -> None:
        """By the variables of each process that has loaded the driver."""
        for pid, process in processes.items():
            reader = process.reader
            if pid not in self._users and process.active and any(map(is_gpu_driver, reader.libraries())):
                self._users.add(pid)
                # The system shows a process's first environment, but notebooks choose their GPU in `os.environ`.
                env = self._target.env if pid == self._target.pid or reader.status.forked else None
                self._usable |= usable_gpus(list(self._handles), reader.environment() or {} if env is None else env)


def our_share(used: list[GpuUsed]) -> float:
    """Of the busiest GPU that is ours, or may be."""
    return max((gpu.share for gpu in used if gpu.ours is not False), default=0.0)


def _ask(function: str, *arguments: Any) -> Any:
    """None where the driver refuses."""
    try:
        return getattr(_nvml(), function)(*arguments)
    except _nvml().NVMLError:
        return None
