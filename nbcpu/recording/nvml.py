"""GPU use, where nvidia-ml-py and a driver are there. Asking creates no CUDA context."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from nbcpu.model.profile import Gpu


@functools.cache
def _library() -> Any:
    with contextlib.suppress(Exception):
        import pynvml

        pynvml.nvmlInit()
        return pynvml
    return None


class Gpus:
    def __init__(self) -> None:
        self._handles: dict[int, Any] = {}
        self._busy_s: dict[int, float] = defaultdict(float)
        self._ours: set[int] = set()
        self._next_census = 0.0
        self.counting = True  # off after the cell
        if nvml := _library():
            with contextlib.suppress(nvml.NVMLError):
                count = nvml.nvmlDeviceGetCount()
                self._handles = {index: nvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)}

    def read(self, start: float, end: float, pids: Collection[int]) -> dict[int, float]:
        """The share of the recent past in which each GPU ran a kernel. The driver averages over up to a second."""
        nvml, shares = _library(), {}
        census = end >= self._next_census
        for index, handle in self._handles.items():
            with contextlib.suppress(nvml.NVMLError):
                shares[index] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
                self._busy_s[index] += shares[index] * (end - start) * self.counting
                if census:
                    self._next_census = end + 1
                    users = {process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
                    if not users.isdisjoint(pids):
                        self._ours.add(index)
        return shares

    def our_share(self, shares: dict[int, float]) -> float:
        return max((share for index, share in shares.items() if index in self._ours or not self._ours), default=0.0)

    def describe(self, host: str) -> tuple[Gpu, ...]:
        # In a container the driver reports the host's process ids, so no match at all proves nothing.
        return tuple(
            Gpu(host, index, self._name(index), busy_s, index in self._ours if self._ours else None)
            for index, busy_s in self._busy_s.items()
        )

    def _name(self, index: int) -> str:
        with contextlib.suppress(_library().NVMLError):
            name = _library().nvmlDeviceGetName(self._handles[index])
            return name.decode() if isinstance(name, bytes) else str(name)
        return "GPU"
