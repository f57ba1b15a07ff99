"""GPU use, where nvidia-ml-py and a driver are there. Asking creates no CUDA context. Runs in the sampler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

from nbcpu.recording.events import Event, GpuUsed, Target

_USERS_EVERY_S = 1.0  # listing a GPU's processes is the expensive call


@functools.cache
def _nvml() -> Any:
    with contextlib.suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


class GpuProbe:
    def __init__(self, target: Target | None = None, emit: Callable[[Event], None] | None = None) -> None:  # MOVED
        self._devices: dict[int, tuple[Any, str]] = {}
        self._ours: set[int] = set()
        self._users_due = 0.0
        if nvml := _nvml():
            with contextlib.suppress(nvml.NVMLError):
                handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
                self._devices = {index: (handle, _name(handle)) for index, handle in enumerate(handles)}

    def read(self, start: float, end: float, pids: Collection[int]) -> list[GpuUsed]:
        """The driver averages each share over up to a second."""
        nvml, used, list_users = _nvml(), [], end >= self._users_due
        if list_users:
            self._users_due = end + _USERS_EVERY_S
        for index, (handle, name) in self._devices.items():
            with contextlib.suppress(nvml.NVMLError):
                if list_users and any(user.pid in pids for user in nvml.nvmlDeviceGetComputeRunningProcesses(handle)):
                    self._ours.add(index)
            with contextlib.suppress(nvml.NVMLError):
                share = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
                used.append(GpuUsed(start, end, index, name, share, index in self._ours))
        return used


def our_share(used: list[GpuUsed]) -> float:
    """Of the busiest GPU that is ours, or of any while none is known to be."""
    return max((gpu.share for gpu in [gpu for gpu in used if gpu.ours] or used), default=0.0)


def _name(handle: Any) -> str:
    with contextlib.suppress(_nvml().NVMLError):
        name = _nvml().nvmlDeviceGetName(handle)
        return name.decode() if isinstance(name, bytes) else str(name)
    return "GPU"
